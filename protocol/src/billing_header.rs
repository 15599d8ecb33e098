//! The line that Claude Code puts before its system prompt.

/// The line differs in each request, so it would defeat both a pod's prefix cache and the gateway's choice of a pod.
pub fn without_billing_header(text: &str) -> &str {
    if !text.starts_with("x-anthropic-billing-header") {
        return text;
    }
    text.split_once('\n').map_or("", |(_, rest)| rest)
}
