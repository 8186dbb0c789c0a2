"""People's side of the gate: answers, conversations, webhooks and sign-in."""
