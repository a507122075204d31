"""Hooks give a lane masks, forced tokens and drafts, for grammars, controllers and speculation."""
