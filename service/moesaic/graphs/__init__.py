"""Records a step once and replays it."""
