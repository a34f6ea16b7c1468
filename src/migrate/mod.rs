//! Moving existing data: `slotmux remap` and `slotmux import`.
