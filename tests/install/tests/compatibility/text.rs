//! Reading declarations, whether in C or in Rust, without regard to their layout.

/// The text less each stretch from `open` to `close`.
pub fn without(text: &str, open: &str, close: &str) -> String {
    let (mut kept, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once(open) {
        kept += before;
        rest = after.split_once(close).map_or("", |(_, rest)| rest);
    }
    kept + rest
}

/// Each stretch between `open` and `close`.
pub fn between<'t>(text: &'t str, open: &'t str, close: &'t str) -> impl Iterator<Item = &'t str> {
    text.split(open).skip(1).filter_map(move |rest| Some(rest.split_once(close)?.0))
}

/// Code on one line, with single spaces and no comma at the end of a list.
pub fn one_line(code: &str) -> String {
    let line = code.split_whitespace().collect::<Vec<_>>().join(" ");
    line.replace("( ", "(").replace(", )", ")").replace(", }", " }").trim_end_matches(',').into()
}

/// Cuts code at each `separator` that is in no brackets.
pub fn split(code: &str, separator: char) -> Vec<&str> {
    let (mut depth, mut previous) = (0, ' ');
    let is_cut = |letter: char| {
        match letter {
            '(' | '[' | '{' | '<' => depth += 1,
            '>' if previous == '-' || previous == '=' => {}
            ')' | ']' | '}' | '>' => depth -= 1,
            _ => {}
        }
        previous = letter;
        letter == separator && depth == 0
    };
    code.split(is_cut).map(str::trim).filter(|part| !part.is_empty()).collect()
}

/// What stands before a declaration's braces, and the members within them.
pub fn members(declaration: &str, separator: char) -> Option<(&str, Vec<&str>)> {
    let (head, rest) = declaration.split_once('{')?;
    Some((head.trim(), split(rest.rsplit_once('}')?.0, separator)))
}
