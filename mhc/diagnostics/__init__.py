"""Health metrics of connections and routers, and the report over runs."""
