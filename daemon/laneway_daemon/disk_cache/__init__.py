"""The disk cache keeps computed prompts beneath the prefix cache, through restarts."""
