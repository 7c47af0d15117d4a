"""A build's results: report.json, report.html and the terminal summary."""
