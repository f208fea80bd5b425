"""State layouts, results and communicators, on which all other packages depend."""
