"""The process that decides: admission, scheduling, supervision, text and the front doors."""
