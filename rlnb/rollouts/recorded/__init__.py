"""Recording a step, and replaying it in place. The loop knows only `Replayer`."""
