"""Loading Cedar rules, and deciding."""
