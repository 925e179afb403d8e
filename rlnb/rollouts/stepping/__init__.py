"""One step without a recording: act, step the env, advance, reset."""
