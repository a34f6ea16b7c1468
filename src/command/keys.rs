//! Where a request's keys are, by the server's key specifications.

use crate::resp::{Reply, Request};

/// Of GEORADIUSBYMEMBER. GEORADIUS has its unit there.
const FIRST_RADIUS_OPTION: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyAccess {
    Read,
    /// Read and changed.
    Update,
    /// Replaced or removed, whatever it held.
    Overwrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyPosition {
    /// The key's place among the request's arguments.
    pub index: usize,
    pub access: KeyAccess,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyLayout {
    Sole(KeyAccess),
    Specs(Vec<KeySpec>),
    /// The specification of SORT does not say where STORE's key is.
    Sort,
    /// The specification of GEORADIUS finds only the first STORE, and the server heeds the last.
    Radius,
    /// A consumer or a group may be called "streams", which misleads the specification's search.
    Streams(KeyAccess),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeySpec {
    pub access: KeyAccess,
    pub begin: Begin,
    pub extent: Extent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Begin {
    Index(usize),
    /// After `word`, searched from `from`; backwards from the end if that is negative.
    Keyword {
        word: String,
        from: i64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Up to `last`, which counts from the end if negative. A `share` of 2 means that only the
    /// first half of the remaining arguments are keys.
    Range {
        last: i64,
        step: usize,
        share: usize,
    },
    Counted {
        count_at: usize,
        first: usize,
        step: usize,
    },
}

impl KeyLayout {
    pub fn none() -> Self {
        Self::Specs(Vec::new())
    }

    /// `specs` is the key specification field of the command's `COMMAND` entry.
    pub fn learn(specs: &Reply) -> Self {
        let specs: Vec<_> = specs.elements().filter_map(|spec| KeySpec::learn(&spec)).collect();
        match &specs[..] {
            [KeySpec { access, begin: Begin::Index(1), extent: Extent::Range { last: 0, .. } }] => {
                Self::Sole(*access)
            }
            _ => Self::Specs(specs),
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Specs(specs) if specs.is_empty())
    }

    pub fn find(&self, request: Request<'_>, found: &mut Vec<KeyPosition>) {
        let mut add = |index, access| {
            if index < request.arg_count() {
                found.push(KeyPosition { index, access });
            }
        };
        match self {
            Self::Sole(access) => add(1, *access),
            Self::Specs(specs) => {
                for spec in specs {
                    let indexes = spec.indexes(request).into_iter().flatten();
                    indexes.for_each(|index| add(index, spec.access));
                }
            }
            Self::Sort => {
                add(1, KeyAccess::Read);
                if let Some(index) = sort_options(request).store {
                    add(index, KeyAccess::Overwrite);
                }
            }
            Self::Radius => {
                add(1, KeyAccess::Read);
                let mut options = FIRST_RADIUS_OPTION..request.arg_count();
                while let Some(option) = options.next() {
                    if (request.is(option, "store") || request.is(option, "storedist"))
                        && let Some(index) = options.next()
                    {
                        add(index, KeyAccess::Overwrite);
                    }
                }
            }
            Self::Streams(access) => {
                stream_options(request).keys.for_each(|index| add(index, *access));
            }
        }
    }

    /// Whether the argument at `index` can say that later ones are keys, beside those that are found.
    pub fn depends_on(&self, index: usize) -> bool {
        match self {
            Self::Sole(_) | Self::Streams(_) => false,
            Self::Specs(specs) => specs.iter().any(|spec| match (&spec.begin, &spec.extent) {
                (Begin::Keyword { .. }, _) => index > 1,
                (Begin::Index(begin), Extent::Counted { count_at, .. }) => {
                    index == begin + count_at
                }
                (Begin::Index(_), Extent::Range { .. }) => false,
            }),
            Self::Sort => index > 1,
            Self::Radius => index >= FIRST_RADIUS_OPTION,
        }
    }
}

impl KeySpec {
    pub(super) fn range(access: KeyAccess, first: usize, last: i64) -> Self {
        let extent = Extent::Range { last, step: 1, share: 0 };
        Self { access, begin: Begin::Index(first), extent }
    }

    /// The keys that follow their number, which is at `index`.
    pub(super) fn counted(access: KeyAccess, index: usize) -> Self {
        let extent = Extent::Counted { count_at: 0, first: 1, step: 1 };
        Self { access, begin: Begin::Index(index), extent }
    }

    fn learn(spec: &Reply) -> Option<Self> {
        let flags: Vec<_> = spec.field("flags")?.elements().map(|flag| flag.text()).collect();
        let has = |wanted: &str| flags.iter().any(|flag| flag.eq_ignore_ascii_case(wanted));
        if has("not_key") {
            return None;
        }
        let access = match () {
            () if has("RO") => KeyAccess::Read,
            () if has("OW") || has("RM") => KeyAccess::Overwrite,
            () => KeyAccess::Update,
        };
        let begin = spec.field("begin_search")?.field("spec")?;
        let find = spec.field("find_keys")?.field("spec")?;
        let signed = |spec: &Reply, name| spec.field(name)?.as_integer();
        let size = |spec: &Reply, name| Some(u16::try_from(signed(spec, name)?).ok()?.into());
        let begin = match begin.field("keyword") {
            Some(word) => Begin::Keyword { word: word.text(), from: signed(&begin, "startfrom")? },
            None => Begin::Index(size(&begin, "index")?),
        };
        let step = size(&find, "keystep").filter(|step| *step > 0)?;
        let extent = match signed(&find, "lastkey") {
            Some(last) => Extent::Range { last, step, share: size(&find, "limit")? },
            None => Extent::Counted {
                count_at: size(&find, "keynumidx")?,
                first: size(&find, "firstkey")?,
                step,
            },
        };
        Some(Self { access, begin, extent })
    }

    fn indexes(&self, request: Request<'_>) -> Option<impl Iterator<Item = usize> + use<>> {
        let count = request.arg_count();
        let begin = match &self.begin {
            Begin::Index(index) => *index,
            Begin::Keyword { word, from } => {
                let is_word = |index: &usize| request.is(*index, word);
                1 + match usize::try_from(*from) {
                    Ok(from) => (from..count).find(is_word)?,
                    Err(_) => (1..=count.checked_add_signed(*from as isize)?).rfind(is_word)?,
                }
            }
        };
        let (first, last, step) = match self.extent {
            Extent::Range { last, step, .. } if last >= 0 => (begin, begin + last as usize, step),
            Extent::Range { last, step, share } => {
                let end = begin + count.checked_sub(begin)? / share.max(1);
                (begin, end.checked_add_signed(last as isize)?, step)
            }
            Extent::Counted { count_at, first, step } => {
                // A node routes by a count such as `1.0` or `+1`, and only then rejects it.
                let is_misspelled = || {
                    let digits = request.get(begin + count_at)?.trim_ascii_start();
                    let digits = digits.strip_prefix(b"+").unwrap_or(digits);
                    digits.iter().find(|byte| **byte != b'0')?.is_ascii_digit().then_some(1)
                };
                let keys = request.integer(begin + count_at).or_else(is_misspelled)?;
                let keys = u32::try_from(keys).ok()? as usize;
                (begin + first, begin + first + keys.checked_sub(1)? * step, step)
            }
        };
        (last < count).then(|| (first..=last).step_by(step))
    }
}

/// The places of the arguments of SORT that name other keys.
#[derive(Default)]
pub struct SortOptions {
    /// The patterns after BY and GET.
    pub patterns: Vec<usize>,
    pub store: Option<usize>,
}

pub fn sort_options(request: Request<'_>) -> SortOptions {
    let (mut options, mut index) = (SortOptions::default(), 2);
    while index + 1 < request.arg_count() {
        if request.is(index, "limit") {
            index += 2;
        } else if request.is(index, "by") || request.is(index, "get") {
            index += 1;
            options.patterns.push(index);
        } else if request.is(index, "store") {
            index += 1;
            options.store = Some(index);
        }
        index += 1;
    }
    options
}

/// The places of the arguments of XREAD and XREADGROUP.
#[derive(Default)]
pub struct StreamOptions {
    /// The timeout after BLOCK.
    pub block: Option<usize>,
    /// Each key's id stands `keys.len()` places after it. Empty if they are unbalanced.
    pub keys: std::ops::Range<usize>,
}

pub fn stream_options(request: Request<'_>) -> StreamOptions {
    let (mut options, mut index) = (StreamOptions::default(), 1);
    while index + 1 < request.arg_count() {
        if request.is(index, "streams") {
            let rest = request.arg_count() - index - 1;
            if rest.is_multiple_of(2) {
                options.keys = index + 1..index + 1 + rest / 2;
            }
            break;
        }
        if request.is(index, "block") {
            options.block = Some(index + 1);
        }
        index += match () {
            () if request.is(index, "group") => 3,
            () if request.is(index, "noack") => 1,
            () => 2,
        };
    }
    options
}
