# Reads with the BigQuery connector on a Spark cluster. See docs/spark.md.

bigquery: {project: acme-prod}
prices: {reader_in_google: true}

engine: spark
spark:
  master: yarn                         # leave it out under spark-submit or Dataproc
  connector: maven                     # or `provided`, when the cluster or `jars` has it
  settings:
    spark.executor.instances: 16
    spark.executor.memoryOverhead: 3g  # the files are written by Python, outside the JVM's heap

staging: gs://acme-migration/bq2hive
warehouse: hdfs:///data/bigquery
ssh: {host: master.dc.example, user: etl}
hive: {host: hive.dc.example, port: 10000, auth: kerberos}
