"""Hooks give a lane masks, forced tokens and drafts, which shape or speed up its reply."""
