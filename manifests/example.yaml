# Which tables, and how. The same manifest serves the test site and the production site.
# Every key is in docs/manifest.md.

defaults:                        # any key of an entry, except source and target
  database: analytics            # without it, each dataset becomes a Hive database of its name

tables:
  - shop.products                # [project.]dataset.table
  - source: shop.customers
    mask: {email: hash, phone: nullify}
    new_columns: refuse
  - crm.*                        # a pattern; the most specific entry that matches a table wins
  - {source: crm.scratch_*, skip: true}

  - source: ga.ga_sessions_*     # date shards fold into one table, partitioned by shard_date
    shards_from: 2023-01-01
    missing: keep                # days that expire in BigQuery stay in Hive
    max_type_length: 4000        # for a metastore that stops types at 4,000 characters

  - source: shop.orders
    target: sales.orders
    format: orc
    exclude: [card_number, billing.iban]
    where: "country = 'DE'"
    sort_by: [customer_id]       # without it, BigQuery's clustering
    statistics: true
    types: {legacy_ts: string}   # text holds any value
    partition_by:                # without it, as in BigQuery
      - region
      - {name: order_month, from: created_at, unit: month}

  - source: shop.clicks
    mode: append                 # never deletes
    watermark: clicked_at
    lookback: 3d

  - source: shop.stock
    route: jdbc
    mode: merge
    keys: [store, sku]
    latest_by: updated_at
    buckets: {by: [sku], count: 8}
    table_type: acid
