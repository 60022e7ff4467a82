//! Sandboxes for AI agents, with undo.
