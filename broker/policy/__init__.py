"""Cedar: loading rules, typing arguments, deciding, and the reviewer's tools."""
