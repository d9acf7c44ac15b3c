# A Kerberos cluster behind a bastion, with bq2hive on a VM in the data's Google region.
# Every key is in docs/site.md.

bigquery:
  project: acme-prod
  billing_project: acme-migration
  temp_dataset: bq2hive_temp           # for views whose result is over 10 GB
  max_bytes_billed: 500GiB
google:
  impersonate: bq2hive@acme-migration.iam.gserviceaccount.com
prices:
  reader_in_google: true

staging: gs://acme-migration/bq2hive
warehouse: hdfs://nameservice1/data/bigquery
bandwidth: 100MB                       # a second, for the whole run

ssh:
  host: master.dc.example
  user: etl
  jump: etl@bastion.dc.example
master:
  setup: . /etc/profile
  kinit: {principal: etl@DC.EXAMPLE, keytab: /home/etl/etl.keytab}
distcp:
  queue: migration
  credential_provider: jceks://hdfs/user/etl/gcs.jceks

hive:
  url: jdbc:hive2://hive.dc.example:10000/default;principal=hive/_HOST@DC.EXAMPLE;ssl=true
  via_ssh: true
  kinit: {principal: etl@DC.EXAMPLE, keytab: ~/etl.keytab}
  ca_file: dc-ca.pem
  after_publish:
    - GRANT SELECT ON TABLE {table} TO ROLE analysts
