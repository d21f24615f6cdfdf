"""The report page, and the tables and figures for a paper."""
