BEGIN TRANSACTION;
CREATE TABLE autotune_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT autotune_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "autotune_version" VALUES('1');
CREATE TABLE gpus (
	id INTEGER NOT NULL,
	name TEXT NOT NULL,
	capability INTEGER NOT NULL,
	sm_count INTEGER NOT NULL,
	CONSTRAINT pk_gpus PRIMARY KEY (id),
	CONSTRAINT uq_gpus_name UNIQUE (name, capability, sm_count)
);
INSERT INTO "gpus" VALUES(1,'imported engine tables',1,1);
INSERT INTO "gpus" VALUES(2,'NVIDIA H100 80GB HBM3',90,132);
CREATE TABLE measurements (
	id INTEGER NOT NULL,
	run_id INTEGER NOT NULL,
	n INTEGER NOT NULL,
	k INTEGER NOT NULL,
	recipe TEXT NOT NULL,
	precise BOOLEAN NOT NULL,
	static BOOLEAN NOT NULL,
	m INTEGER NOT NULL,
	mode TEXT NOT NULL,
	stage TEXT NOT NULL,
	kernel TEXT NOT NULL,
	config TEXT NOT NULL,
	kernel_hash TEXT NOT NULL,
	status TEXT NOT NULL,
	time_us DOUBLE,
	detail TEXT NOT NULL,
	CONSTRAINT pk_measurements PRIMARY KEY (id),
	CONSTRAINT fk_measurements_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "measurements" VALUES(1,1,4096,7168,'vllm-blockwise',1,0,1,'graph','search','vllm-blockwise','{"block_k":128,"block_m":16,"block_n":32,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(2,1,4096,7168,'vllm-blockwise',1,0,2,'graph','search','vllm-blockwise','{"block_k":128,"block_m":16,"block_n":32,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(3,1,4096,7168,'vllm-blockwise',1,0,4,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(4,1,4096,7168,'vllm-blockwise',1,0,8,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(5,1,4096,7168,'vllm-blockwise',1,0,16,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(6,1,4096,7168,'vllm-blockwise',1,0,32,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(7,1,4096,7168,'vllm-blockwise',1,0,64,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(8,1,4096,7168,'vllm-blockwise',1,0,128,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(9,1,4096,7168,'vllm-blockwise',1,0,256,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(10,1,4096,7168,'vllm-blockwise',1,0,512,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(11,1,4096,7168,'vllm-blockwise',1,0,1024,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(12,1,4096,7168,'vllm-blockwise',1,0,2048,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(13,1,4096,7168,'vllm-blockwise',1,0,4096,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(14,1,4096,7168,'vllm-blockwise',1,0,8192,'graph','search','vllm-blockwise','{"block_k":128,"block_m":32,"block_n":64,"group_m":16,"stages":3,"warps":4}','','unavailable',NULL,'imported, not timed');
INSERT INTO "measurements" VALUES(15,2,4096,7168,'vllm-blockwise',1,0,16,'graph','search','vllm-blockwise','{"block_k":128,"block_m":16,"block_n":32,"group_m":16,"stages":3,"warps":4}','hash','ok',10.5,'');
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
INSERT INTO "runs" VALUES(1,1,'','','','2026-12-26T10:50:26Z',0,'');
INSERT INTO "runs" VALUES(2,2,'2.11.0','3.6.0','580.1','2026-01-31T12:00:00Z',0,'3.6');
CREATE TABLE winners (
	id INTEGER NOT NULL,
	run_id INTEGER,
	gpu_id INTEGER NOT NULL,
	n INTEGER NOT NULL,
	k INTEGER NOT NULL,
	recipe TEXT NOT NULL,
	precise BOOLEAN NOT NULL,
	static BOOLEAN NOT NULL,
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
	CONSTRAINT pk_winners PRIMARY KEY (id),
	CONSTRAINT fk_winners_run_id FOREIGN KEY(run_id) REFERENCES runs (id),
	CONSTRAINT fk_winners_gpu_id FOREIGN KEY(gpu_id) REFERENCES gpus (id)
);
INSERT INTO "winners" VALUES(1,2,2,4096,7168,'vllm-blockwise',1,0,9,16,'graph','fp8',20.0,'vllm-blockwise','{"block_k":128,"block_m":16,"block_n":32,"group_m":16,"stages":3,"warps":4}','hash',10.0,NULL,NULL,NULL,NULL,'2.11.0','3.6.0','580.1','2026-01-31T12:00:00Z',0,1);
INSERT INTO "winners" VALUES(2,2,2,4096,7168,'sglang-channelwise',0,0,1,1,'graph','bf16',20.0,'sglang-channelwise','{"block_k":128,"block_m":16,"block_n":32,"stages":3,"warps":4}','hash',10.0,NULL,NULL,NULL,NULL,'2.11.0','3.6.0','580.1','2026-01-31T12:00:00Z',0,1);
CREATE INDEX ix_measurements_problem ON measurements (n, k, m, recipe);
CREATE UNIQUE INDEX uq_winners_current_slot ON winners (gpu_id, n, k, recipe, precise, static, m_min, coalesce(m_max, 0), mode, replayed) WHERE is_current;
CREATE VIEW current_winners AS
        SELECT g.name AS gpu_name, g.capability, g.sm_count, w.n, w.k, w.recipe, w.precise, w.static,
               w.m_min, w.m_max, w.mode, w.precision, w.bf16_us,
               w.fp8_kernel, w.fp8_config, w.fp8_kernel_hash, w.fp8_time_us,
               w.runner_up_kernel, w.runner_up_config, w.runner_up_kernel_hash, w.runner_up_time_us,
               w.torch, w.triton, w.driver, w.date, w.replayed
        FROM winners AS w JOIN gpus AS g ON g.id = w.gpu_id
        WHERE w.is_current;
COMMIT;
