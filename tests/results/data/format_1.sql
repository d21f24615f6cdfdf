-- A store as format 1 wrote it. Never regenerate this file: every later release must open it.
PRAGMA application_id = 1802926192;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE derived (name TEXT PRIMARY KEY, source TEXT NOT NULL, value TEXT NOT NULL);
CREATE TABLE failures (cell TEXT NOT NULL, row TEXT NOT NULL, message TEXT NOT NULL, PRIMARY KEY (cell, row));
INSERT INTO "failures" VALUES('tiny/snapkv/0.5/0.0/','needle#0','out of memory');
CREATE TABLE grids (id TEXT PRIMARY KEY, command TEXT NOT NULL, versions TEXT NOT NULL, stamp INTEGER NOT NULL);
INSERT INTO "grids" VALUES('pddbdu6l','python -m kvexp -m press=no_press,kvzip,snapkv','{"kvexp": "0.1.0", "torch": "2.13.0"}',1798915127840597408);
CREATE TABLE keys (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE);
INSERT INTO "keys" VALUES(1,'tiny/no_press/0/0.0/');
INSERT INTO "keys" VALUES(2,'needle#0');
INSERT INTO "keys" VALUES(3,'needle#1');
INSERT INTO "keys" VALUES(4,'tiny/kvzip/0.5/0.0/');
CREATE TABLE results (
    cell INTEGER NOT NULL REFERENCES keys,
    row INTEGER NOT NULL REFERENCES keys,
    stamp INTEGER NOT NULL,
    score REAL,
    prediction TEXT NOT NULL,
    details TEXT NOT NULL,
    arrays BLOB NOT NULL,
    -- Last, because SQLite reads a record only as far as the columns asked for.
    view TEXT,
    keep TEXT,
    UNIQUE (cell, row)
);
INSERT INTO "results" VALUES(1,2,1798915127842524783,100.0,'The number is 1000.','{"shape":[3,2,6,10],"context_tokens":1000,"truncated_tokens":0,"generated_tokens":7,"achieved_ratio":0.6000000000000001,"cache_bytes":1228800,"floors":{},"first_token_logprobs":[[5,-0.25],[17,-2.0],[3,-3.5],[99,-4.0],[41,-6.0]],"seconds":{"prefill":2.0,"score":0.25,"decode":0.5},"answer_tokens":4,"answer_kept":3.0,"kl":null,"top1":null}',X'9001000058020000640000002C010000F4010000F4010000F401000064000000C80000006400000050000000140000006400000064000000640000006400000064000000640000006400000064000000640000006400000000007A43000048420000C8420000484200002042000020410000C8420000A041000020420000A041000080410000804000007A43000048420000C84200004842000020420000204100002042000020420000204200002042000020420000204200002042000020420000204200002042',NULL,NULL);
INSERT INTO "results" VALUES(1,3,1798915127842524783,100.0,'The number is 1000.','{"shape":[3,2,6,10],"context_tokens":1000,"truncated_tokens":0,"generated_tokens":7,"achieved_ratio":0.6000000000000001,"cache_bytes":1228800,"floors":{},"first_token_logprobs":[[5,-0.25],[17,-2.0],[3,-3.5],[99,-4.0],[41,-6.0]],"seconds":{"prefill":2.0,"score":0.25,"decode":0.5},"answer_tokens":4,"answer_kept":3.0,"kl":null,"top1":null}',X'9001000058020000640000002C010000F4010000F4010000F401000064000000C80000006400000050000000140000006400000064000000640000006400000064000000640000006400000064000000640000006400000000007A43000048420000C8420000484200002042000020410000C8420000A041000020420000A041000080410000804000007A43000048420000C84200004842000020420000204100002042000020420000204200002042000020420000204200002042000020420000204200002042',NULL,NULL);
INSERT INTO "results" VALUES(4,2,1798915127844072812,50.0,'数字 1000','{"shape":[3,2,6,10],"context_tokens":1000,"truncated_tokens":0,"generated_tokens":7,"achieved_ratio":0.6000000000000001,"cache_bytes":1228800,"floors":{"empty_layer":2},"first_token_logprobs":[[5,-0.25],[17,-2.0],[3,-3.5],[99,-4.0],[41,-6.0]],"seconds":{"prefill":2.0,"score":0.25,"decode":0.5},"answer_tokens":4,"answer_kept":3.0,"kl":0.5,"top1":0.75}',X'9001000058020000640000002C010000F4010000F4010000F401000064000000C80000006400000050000000140000006400000064000000640000006400000064000000640000006400000064000000640000006400000000007A43000048420000C8420000484200002042000020410000C8420000A041000020420000A041000080410000804000007A43000048420000C84200004842000020420000204100002042000020420000204200002042000020420000204200002042000020420000204200002042','{"texts":["a"," b"],"heads":[6,1],"demoted":[1]}','oA==');
INSERT INTO "results" VALUES(4,3,1798915127844072812,0.0,'The number is 1000.','{"shape":[3,2,6,10],"context_tokens":1000,"truncated_tokens":0,"generated_tokens":7,"achieved_ratio":0.6000000000000001,"cache_bytes":1228800,"floors":{},"first_token_logprobs":[[5,-0.25],[17,-2.0],[3,-3.5],[99,-4.0],[41,-6.0]],"seconds":{"prefill":2.0,"score":0.25,"decode":0.5},"answer_tokens":4,"answer_kept":3.0,"kl":null,"top1":null}',X'9001000058020000640000002C010000F4010000F4010000F401000064000000C80000006400000050000000140000006400000064000000640000006400000064000000640000006400000064000000640000006400000000007A43000048420000C8420000484200002042000020410000C8420000A041000020420000A041000080410000804000007A43000048420000C84200004842000020420000204100002042000020420000204200002042000020420000204200002042000020420000204200002042',NULL,NULL);
CREATE TABLE row_sets (key TEXT PRIMARY KEY, rows TEXT NOT NULL);
INSERT INTO "row_sets" VALUES('ytln3i6xhxyue6tk','[{"key": "needle#0", "index": 0, "task": "needle", "context_key": "context of needle#0", "question": "What is the number for key 0?", "answers": ["1000"], "buckets": []}, {"key": "needle#1", "index": 1, "task": "needle", "context_key": "context of needle#1", "question": "What is the number for key 1?", "answers": ["1001"], "buckets": []}]');
CREATE TABLE runs (
    grid TEXT NOT NULL REFERENCES grids,
    position INTEGER NOT NULL,
    id TEXT NOT NULL,
    cell TEXT NOT NULL,
    row_set TEXT NOT NULL REFERENCES row_sets,
    PRIMARY KEY (grid, position)
);
INSERT INTO "runs" VALUES('pddbdu6l',0,'qfmwsvae','{"key": "tiny/no_press/0/0.0/", "press": "no_press", "config": {"model": {"name": "tiny", "revision": "rev-tiny", "dtype": "float32", "device": "cpu"}, "press": {"scorer": "no_press", "structure_demotion": 0.0, "structure_min_repeats": 4}, "dataset": {"name": "synthetic", "tasks": null, "limit": null, "fraction": null}, "ratio": 0, "budget": null, "query_aware": false, "max_new_tokens": null, "seed": 0, "output_dir": "outputs", "experiment_name": "kvexp", "batch_size": null}, "baseline_key": "tiny/no_press/0/0.0/", "twin_key": null}','ytln3i6xhxyue6tk');
INSERT INTO "runs" VALUES('pddbdu6l',1,'6dyk4dkb','{"key": "tiny/kvzip/0.5/0.0/", "press": "kvzip", "config": {"model": {"name": "tiny", "revision": "rev-tiny", "dtype": "float32", "device": "cpu"}, "press": {"scorer": "kvzip", "structure_demotion": 0.0, "structure_min_repeats": 4}, "dataset": {"name": "synthetic", "tasks": null, "limit": null, "fraction": null}, "ratio": 0.5, "budget": null, "query_aware": false, "max_new_tokens": null, "seed": 0, "output_dir": "outputs", "experiment_name": "kvexp", "batch_size": null}, "baseline_key": "tiny/no_press/0/0.0/", "twin_key": null}','ytln3i6xhxyue6tk');
INSERT INTO "runs" VALUES('pddbdu6l',2,'ylzbgn4i','{"key": "tiny/snapkv/0.5/0.0/", "press": "snapkv", "config": {"model": {"name": "tiny", "revision": "rev-tiny", "dtype": "float32", "device": "cpu"}, "press": {"scorer": "snapkv", "structure_demotion": 0.0, "structure_min_repeats": 4}, "dataset": {"name": "synthetic", "tasks": null, "limit": null, "fraction": null}, "ratio": 0.5, "budget": null, "query_aware": false, "max_new_tokens": null, "seed": 0, "output_dir": "outputs", "experiment_name": "kvexp", "batch_size": null}, "baseline_key": "tiny/no_press/0/0.0/", "twin_key": null}','ytln3i6xhxyue6tk');
CREATE INDEX result_stamps ON results (cell, row, stamp);
CREATE INDEX run_ids ON runs (id);
COMMIT;
