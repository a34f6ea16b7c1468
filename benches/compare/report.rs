//! Medians and Markdown tables.

/// Panics without values.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

/// The distance between the extremes, as a share of the median.
pub fn spread(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let lowest = values.clone().fold(f64::INFINITY, f64::min);
    let highest = values.clone().fold(f64::NEG_INFINITY, f64::max);
    (highest - lowest) / median(values)
}

/// Rounds, and groups the digits: `1,234,567`.
pub fn grouped(number: f64) -> String {
    let mut text = format!("{number:.0}");
    for position in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(position, ',');
    }
    text
}

/// The first `labels` columns are aligned left, and the figures after them right.
pub fn print_table<const N: usize>(header: [&str; N], labels: usize, rows: &[[String; N]]) {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].len()).fold(header[column].len(), usize::max)
    });
    let print_row = |cells: [&str; N]| {
        for (column, (cell, width)) in cells.into_iter().zip(widths).enumerate() {
            if column < labels {
                print!("| {cell:<width$} ");
            } else {
                print!("| {cell:>width$} ");
            }
        }
        println!("|");
    };
    println!();
    print_row(header);
    for (column, width) in widths.into_iter().enumerate() {
        print!("|{}{}", "-".repeat(width + 1), if column < labels { '-' } else { ':' });
    }
    println!("|");
    for row in rows {
        print_row(row.each_ref().map(String::as_str));
    }
}
