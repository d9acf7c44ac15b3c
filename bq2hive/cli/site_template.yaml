# A bq2hive site: where things are. Replace the words in capitals, then run: bq2hive doctor
# Every key is in docs/site.md. A password is always given as the name of an environment variable.
bigquery:
  project: GOOGLE_PROJECT            # the login is `gcloud auth application-default login`, or see google.credentials_file

staging: gs://BUCKET/bq2hive         # files wait here for the cluster, and are removed once published
transfer: auto                       # or distcp, gsutil, gcloud, or sftp where the cluster cannot reach Google
warehouse: hdfs:///data/bigquery

ssh:
  host: MASTER_HOST                  # ~/.ssh/config, the agent and ~/.ssh/known_hosts are used
  user: SSH_USER
  # jump: USER@BASTION_HOST

hive:
  host: HIVE_HOST                    # or, in place of all these keys, url: jdbc:hive2://...
  port: 10000
  auth: none                         # or kerberos, ldap, nosasl
  # via_ssh: true                    # if only the master can reach Hive

# With nothing but a JDBC URL, delete staging, transfer, warehouse and ssh, and set:
# route: jdbc
