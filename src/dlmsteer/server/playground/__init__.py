"""The page at /. The browser holds the text and the review, and the server holds only uploads."""
