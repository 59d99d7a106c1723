BEGIN TRANSACTION;
CREATE TABLE autotune_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT autotune_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "autotune_version" VALUES('2');
CREATE TABLE gpus (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	capability INTEGER NOT NULL,
	sm_count INTEGER NOT NULL,
	CONSTRAINT pk_gpus PRIMARY KEY (id),
	CONSTRAINT uq_gpus_name UNIQUE (name, capability, sm_count)
);
INSERT INTO "gpus" VALUES(1,'NVIDIA H100 80GB HBM3',90,132);
INSERT INTO "gpus" VALUES(2,'Ünï "GPU"''); DROP TABLE gpus; -- :n %s ?',89,58);
CREATE TABLE "measurements" (
	id INTEGER NOT NULL,
	run_id INTEGER NOT NULL,
	m INTEGER NOT NULL,
	mode TEXT NOT NULL,
	stage TEXT NOT NULL,
	kernel TEXT NOT NULL,
	config TEXT NOT NULL,
	kernel_hash TEXT NOT NULL,
	status TEXT NOT NULL,
	time_us DOUBLE,
	detail TEXT NOT NULL,
	operation TEXT NOT NULL,
	"key" TEXT NOT NULL,
	CONSTRAINT pk_measurements PRIMARY KEY (id),
	CONSTRAINT fk_measurements_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
CREATE TABLE runs (
	id INTEGER NOT NULL,
	gpu_id INTEGER NOT NULL,
	torch TEXT NOT NULL,
	triton TEXT NOT NULL,
	driver TEXT NOT NULL,
	date TEXT NOT NULL,
	replayed BOOLEAN NOT NULL,
	triton_minor TEXT NOT NULL,
	CONSTRAINT pk_runs PRIMARY KEY (id),
	CONSTRAINT fk_runs_gpu_id FOREIGN KEY(gpu_id) REFERENCES gpus (id)
);
CREATE TABLE seeds (
	id INTEGER NOT NULL,
	operation TEXT NOT NULL,
	"key" TEXT NOT NULL,
	m INTEGER NOT NULL,
	kernel TEXT NOT NULL,
	config TEXT NOT NULL,
	CONSTRAINT pk_seeds PRIMARY KEY (id)
);
CREATE TABLE "winners" (
	id INTEGER NOT NULL,
	run_id INTEGER,
	gpu_id INTEGER NOT NULL,
	n INTEGER,
	k INTEGER,
	recipe TEXT,
	precise BOOLEAN,
	static BOOLEAN,
	m_min INTEGER NOT NULL,
	m_max INTEGER,
	mode TEXT NOT NULL,
	precision TEXT NOT NULL,
	bf16_us DOUBLE NOT NULL,
	fp8_kernel TEXT,
	fp8_config TEXT,
	fp8_kernel_hash TEXT,
	fp8_time_us DOUBLE,
	runner_up_kernel TEXT,
	runner_up_config TEXT,
	runner_up_kernel_hash TEXT,
	runner_up_time_us DOUBLE,
	torch TEXT NOT NULL,
	triton TEXT NOT NULL,
	driver TEXT NOT NULL,
	date TEXT NOT NULL,
	replayed BOOLEAN NOT NULL,
	is_current BOOLEAN NOT NULL,
	operation TEXT NOT NULL,
	"key" TEXT NOT NULL,
	CONSTRAINT pk_winners PRIMARY KEY (id),
	CONSTRAINT fk_winners_gpu_id FOREIGN KEY(gpu_id) REFERENCES gpus (id),
	CONSTRAINT fk_winners_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "winners" VALUES(1,NULL,1,4096,14336,'rowwise',0,0,9,16,'graph','fp8',40.25,'fast','{"block_m":16,"split_k":4}','0f3a',21.5,'portable','{"block_m":32,"swap":0}','77c1',3.00000000000000044408e-01,'2.11.0','3.6.0','580.65.06','2026-01-31T12:00:00Z',0,1,'dense','{"k":14336,"n":4096,"precise":false,"recipe":"rowwise","static":false}');
INSERT INTO "winners" VALUES(2,NULL,1,4096,14336,'rowwise',0,0,9,16,'graph','fp8',40.25,'fast','{"block_m":16,"split_k":4}','0f3a',21.5,NULL,NULL,NULL,NULL,'2.11.0','3.6.0','580.65.06','2026-01-31T12:00:00Z',1,1,'dense','{"k":14336,"n":4096,"precise":false,"recipe":"rowwise","static":false}');
INSERT INTO "winners" VALUES(3,NULL,1,4096,14336,'rowwise',0,0,4097,NULL,'eager','bf16',40.25,'fast','{"block_m":16,"split_k":4}','0f3a',21.5,'portable','{"block_m":32,"swap":0}','77c1',3.00000000000000044408e-01,'2.11.0','3.6.0','580.65.06','2026-01-31T12:00:00Z',0,1,'dense','{"k":14336,"n":4096,"precise":false,"recipe":"rowwise","static":false}');
INSERT INTO "winners" VALUES(4,NULL,2,2147483647,1,'tensorwise',1,1,9,16,'graph','bf16',40.25,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'2.11.0','3.6.0','580.65.06','2026-01-31T12:00:00Z',0,1,'dense','{"k":1,"n":2147483647,"precise":true,"recipe":"tensorwise","static":true}');
INSERT INTO "winners" VALUES(5,NULL,2,NULL,NULL,NULL,NULL,NULL,9,16,'graph','bf16',40.25,'fast','{"block_m":16,"split_k":4}','0f3a',21.5,'portable','{"block_m":32,"swap":0}','77c1',3.00000000000000044408e-01,'2.11.0','3.6.0','580.65.06','2026-01-31T12:00:00Z',0,1,'dense','{"fused":true,"k":14336,"n":4096,"precise":false,"recipe":"rowwise","static":false}');
INSERT INTO "winners" VALUES(6,NULL,2,NULL,NULL,NULL,NULL,NULL,9,16,'graph','fp8',40.25,'fast','{"block_m":16,"split_k":4}','0f3a',21.5,NULL,NULL,NULL,NULL,'2.11.0','3.6.0','580.65.06','2026-01-31T12:00:00Z',0,1,'experts','{"k":14336,"n":4096,"precise":false,"recipe":"rowwise","static":false}');
INSERT INTO "winners" VALUES(7,NULL,2,NULL,NULL,NULL,NULL,NULL,9,NULL,'graph','fp8',40.25,'fast','{"block_m":16,"split_k":4}','0f3a',21.5,'portable','{"block_m":32,"swap":0}','77c1',3.00000000000000044408e-01,'2.11.0','3.6.0','580.65.06','2026-01-31T12:00:00Z',0,1,'odd''; --','{"zero":0,"\u00e9 \"%s":"a\nb"}');
CREATE INDEX ix_seeds_problem ON seeds (operation, "key", m);
CREATE INDEX ix_measurements_problem ON measurements (operation, "key", m);
CREATE UNIQUE INDEX uq_winners_current_slot ON winners (gpu_id, operation, "key", m_min, coalesce(m_max, 0), mode, replayed) WHERE is_current;
CREATE VIEW current_winners AS
SELECT g.name AS gpu_name, g.capability, g.sm_count, w.n, w.k, w.recipe, w.precise, w.static,
       w.m_min, w.m_max, w.mode, w.precision, w.bf16_us,
       w.fp8_kernel, w.fp8_config, w.fp8_kernel_hash, w.fp8_time_us,
       w.runner_up_kernel, w.runner_up_config, w.runner_up_kernel_hash, w.runner_up_time_us,
       w.torch, w.triton, w.driver, w.date, w.replayed
FROM winners AS w JOIN gpus AS g ON g.id = w.gpu_id
WHERE w.is_current AND w.n IS NOT NULL;
CREATE VIEW current_operation_winners AS
SELECT g.name AS gpu_name, g.capability, g.sm_count, w.operation, w.key,
       w.m_min, w.m_max, w.mode, w.precision = 'fp8' AS beats_baseline, w.bf16_us AS baseline_us,
       w.fp8_kernel AS best_kernel, w.fp8_config AS best_config,
       w.fp8_kernel_hash AS best_kernel_hash, w.fp8_time_us AS best_time_us,
       w.runner_up_kernel, w.runner_up_config, w.runner_up_kernel_hash, w.runner_up_time_us,
       w.torch, w.triton, w.driver, w.date, w.replayed
FROM winners AS w JOIN gpus AS g ON g.id = w.gpu_id
WHERE w.is_current AND w.n IS NULL;
COMMIT;
