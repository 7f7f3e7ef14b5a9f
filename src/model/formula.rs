//! Cells that a spreadsheet would run.

/// `cell` with a leading `'` if it is a formula, or if [`unguarded`] would take it for a guarded one.
pub fn guarded(cell: String) -> String {
    if needs_guard(&cell) {
        format!("'{cell}")
    } else {
        cell
    }
}

/// What `cell` was before [`guarded`] changed it, if it did.
pub fn unguarded(cell: &str) -> Option<&str> {
    cell.strip_prefix('\'').filter(|rest| needs_guard(rest))
}

/// The text of `="0123"`, which is how exports keep a spreadsheet from dropping zeros.
pub fn unwrapped(cell: &str) -> Option<&str> {
    cell.strip_prefix("=\"")?
        .strip_suffix('"')
        .filter(|text| !text.contains('"'))
}

/// A negative number needs none.
pub fn needs_guard(cell: &str) -> bool {
    let cell = cell.trim_start_matches('\'');
    let is_number = |digits: &str| {
        digits
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.' || byte == b',')
    };
    cell.trim_start().starts_with(['=', '+', '-', '@'])
        && !cell.strip_prefix('-').is_some_and(is_number)
}
