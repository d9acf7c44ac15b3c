BEGIN TRANSACTION;
CREATE TABLE memos (site TEXT, key TEXT, value TEXT, PRIMARY KEY (site, key));
CREATE TABLE outcomes (site TEXT, run TEXT, command TEXT, ended REAL, target TEXT, outcome TEXT);
INSERT INTO "outcomes" VALUES('hive:10000','20270102T095115-dc051962','run',1.79888348234099936483e+09,'shop.orders','{"source": "shop.orders", "target": "shop.orders", "status": "published", "rows": 50000, "bytes_copied": 1456205, "ddl": [], "error": null, "reason": null, "action": "reload", "why": "--force", "where": "", "description": "", "rows_read": 50000, "source_bytes": 2735297, "bytes_to_read": 2735297, "query_bytes": 0, "cost": {}, "load": "20270102T095115-0684e3fc", "snapshot": "2027-01-02T09:51:15.652Z", "encoding": "parquet-int96-julian", "provisional": false, "fallbacks": [], "readers": ["arrow"], "renames": {}, "kept_as_text": {}, "notes": [], "checks": {"counts": 1798883476.878682, "checksums": 1798883481.8322768, "read_back": 1798883482.0901082}, "stages": {"prepare": [1798883475.956797, 1798883475.9568465], "extract": [1798883475.9587233, 1798883476.878685], "transfer": [1798883476.8787048, 1798883481.8322804], "publish": [1798883481.8323002, 1798883482.3315713]}, "removed": {}}');
CREATE INDEX outcomes_by_target ON outcomes (site, target, ended);
COMMIT;
PRAGMA user_version = 1;
