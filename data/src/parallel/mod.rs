//! Line-aligned text in two languages.
