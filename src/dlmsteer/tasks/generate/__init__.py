"""Writing new text: continuing, chatting and filling gaps."""
