//! Python's `string.Template.safe_substitute`, on bytes.

/// Replaces `$name` and `${name}` for each of `values`, and `$$` by `$`. All else stays.
pub(super) fn substitute(template: &[u8], values: &[(&str, &str)]) -> Vec<u8> {
    let mut result = Vec::with_capacity(template.len());
    let mut rest = template;
    while let [first, tail @ ..] = rest {
        let replaced = if *first == b'$' { placeholder(tail, values) } else { None };
        let (text, after) = replaced.unwrap_or((std::slice::from_ref(first), tail));
        result.extend_from_slice(text);
        rest = after;
    }
    result
}

/// The value of the placeholder that follows a `$`, and what comes after it.
fn placeholder<'a>(text: &'a [u8], values: &[(&str, &'a str)]) -> Option<(&'a [u8], &'a [u8])> {
    if let Some(after) = text.strip_prefix(b"$") {
        return Some((b"$", after));
    }
    values.iter().find_map(|(name, value)| {
        let after = match text.strip_prefix(b"{") {
            Some(braced) => braced.strip_prefix(name.as_bytes())?.strip_prefix(b"}")?,
            None => text.strip_prefix(name.as_bytes()).filter(|after| {
                !after.first().is_some_and(|next| next.is_ascii_alphanumeric() || *next == b'_')
            })?,
        };
        Some((value.as_bytes(), after))
    })
}

#[cfg(test)]
mod tests {
    use super::substitute;

    #[test]
    fn only_whole_known_names_are_replaced() {
        for (template, expected) in [
            ("${local_rank}x $local_rank.log", "7x 7.log"),
            ("$local_ranks ${local_rank $rank ${}", "$local_ranks ${local_rank $rank ${}"),
            ("$$local_rank $$$local_rank $", "$local_rank $7 $"),
        ] {
            let result = substitute(template.as_bytes(), &[("local_rank", "7")]);
            assert_eq!(String::from_utf8(result).unwrap(), expected);
        }
    }
}
