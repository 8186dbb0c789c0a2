"""MuJoCo tasks, their controllers and the batch runner. Imports nothing else of the broker."""
