"""From a call's JSON to one typed value, and the facts that rules read of it."""
