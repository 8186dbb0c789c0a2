"""Cedar: loading rules, deciding calls, and the reviewer's tools."""
