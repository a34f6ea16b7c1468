//! A bar chart of the speed scenario, as SVG.

const COLOURS: [&str; 5] = ["#1f6feb", "#9aa4af", "#d29922", "#2da44e", "#a371f7"];
const LABEL_WIDTH: usize = 130;
const BAR_LENGTH: f64 = 400.0;
const LINE: usize = 16;

/// One load, with each proxy's requests per CPU second.
pub struct Group<'a> {
    pub title: &'a str,
    pub bars: Vec<(&'a str, f64)>,
}

/// Each group has its own scale, because the loads differ by a factor of fifty.
pub fn draw(groups: &[Group<'_>]) -> String {
    let text = |x: usize, y: usize, content: &str| {
        let content = content.replace('&', "&amp;").replace('<', "&lt;");
        format!("<text x='{x}' y='{}'>{content}</text>\n", y + 11)
    };
    let mut body = text(10, 8, "Requests per second of proxy CPU time; longer is better");
    let mut y = 2 * LINE;
    for group in groups {
        body += &text(10, y, group.title);
        let best = group.bars.iter().map(|(_, figure)| *figure).fold(0.0, f64::max);
        for ((name, figure), colour) in group.bars.iter().zip(COLOURS.iter().cycle()) {
            let length = (BAR_LENGTH * figure / best) as usize;
            body += &format!(
                "<rect x='{LABEL_WIDTH}' y='{y}' width='{length}' height='13' fill='{colour}'/>\n"
            );
            body += &text(LABEL_WIDTH + length + 6, y, name);
            y += LINE;
        }
        y += LINE / 2;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='620' height='{y}' \
         font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}
