//! Columns, as kubectl prints them.

pub fn print(header: &[&str], rows: Vec<Vec<String>>) {
    let lines: Vec<Vec<String>> =
        [header.iter().map(ToString::to_string).collect()].into_iter().chain(rows).collect();
    let width = |column: usize| {
        lines.iter().filter_map(|line| Some(line.get(column)?.chars().count())).max()
    };
    let widths: Vec<usize> = (0..header.len()).filter_map(width).collect();
    for line in &lines {
        let cells = line.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}"));
        println!("{}", cells.collect::<Vec<_>>().join("   ").trim_end());
    }
}
