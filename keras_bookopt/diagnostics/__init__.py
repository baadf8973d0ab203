"""Why training fails (section 8.2): measurements -> findings with remedies -> a report."""
