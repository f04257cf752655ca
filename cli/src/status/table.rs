//! Tables whose rows never wrap.

/// One column, with its heading first.
pub struct Column {
    pub cells: Vec<String>,
    pub is_number: bool,
    /// How narrow it may be cut. `None` for a column that is never cut.
    pub narrowest: Option<usize>,
}

impl Column {
    pub fn text(heading: &str, cells: impl IntoIterator<Item = String>, narrowest: usize) -> Self {
        Self { is_number: false, narrowest: Some(narrowest), ..Self::numbers(heading, cells) }
    }

    pub fn numbers(heading: &str, cells: impl IntoIterator<Item = String>) -> Self {
        let cells = [heading.to_owned()].into_iter().chain(cells).collect();
        Self { cells, is_number: true, narrowest: None }
    }
}

/// The lines of a table of at most `width` characters. A column with nothing in it is left out.
/// If cutting the text is not enough, so are the last columns of numbers.
pub fn lines(mut columns: Vec<Column>, width: usize) -> Vec<String> {
    columns.retain(|column| column.cells.iter().skip(1).any(|cell| !cell.is_empty()));
    let widest = |column: &Column| {
        column.cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0).min(width)
    };
    let least = |columns: &[Column]| {
        Vec::from_iter(columns.iter().map(|it| widest(it).min(it.narrowest.unwrap_or(usize::MAX))))
    };
    let total = |widths: &[usize], gap: usize| {
        widths.iter().map(|width| width + gap).sum::<usize>().saturating_sub(gap)
    };
    while total(&least(&columns), 1) > width
        && let Some(last) = columns.iter().rposition(|column| column.is_number)
    {
        columns.remove(last);
    }
    let (mut widths, least) = (Vec::from_iter(columns.iter().map(widest)), least(&columns));
    let gap = if total(&least, 2) <= width { 2 } else { 1 };
    for _ in width..total(&widths, gap) {
        let spare = widths.iter_mut().zip(&least).filter(|(width, least)| **width > **least);
        if let Some((width, _)) = spare.max_by_key(|(width, least)| **width - **least) {
            *width -= 1;
        }
    }
    let line = |row: usize| {
        let cell = |(column, &width): (&Column, &usize)| {
            let cell = clip(column.cells.get(row).map_or("", String::as_str), width);
            if column.is_number { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        };
        let cells = Vec::from_iter(columns.iter().zip(&widths).map(cell));
        clip(cells.join(&" ".repeat(gap)).trim_end(), width)
    };
    (0..columns.first().map_or(0, |column| column.cells.len())).map(line).collect()
}

/// `text` in at most `width` characters. An ellipsis marks a cut.
pub fn clip(text: &str, width: usize) -> String {
    match text.chars().nth(width) {
        None => text.to_owned(),
        Some(_) => text.chars().take(width.saturating_sub(1)).chain(['…']).take(width).collect(),
    }
}
