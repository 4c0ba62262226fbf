"""The trainer's Lightning callbacks: metrics, loggers, health, the summary and a user's own."""
