"""An operator sees logs, metrics, traces and the timeline. None holds anyone's text."""
