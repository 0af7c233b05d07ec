"""From stored rows to tables, verdicts and figures, with no model and no network access."""
