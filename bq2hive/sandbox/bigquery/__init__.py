"""A BigQuery stand-in: REST for metadata and queries, gRPC for the Storage Read API."""
