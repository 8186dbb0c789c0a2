-- The tables of audit.duckdb. docs/record.md says how to verify them.
-- Plain types only, and no keys: the Merkle tree is what holds the rows in place.

CREATE TABLE archive_info (
    format_version INTEGER,
    verifier_key VARCHAR
);
COMMENT ON TABLE archive_info IS 'One row that says what this file is.';
COMMENT ON COLUMN archive_info.format_version IS 'The version of these tables and views.';
COMMENT ON COLUMN archive_info.verifier_key IS 'The C2SP key of the checkpoints. Compare it with a copy from the owner.';

CREATE TABLE receipts (
    seq BIGINT,
    recorded_at TIMESTAMP,
    kind VARCHAR,
    client_id VARCHAR,
    grant_id VARCHAR,
    operation_id VARCHAR,
    tool VARCHAR,
    decision VARCHAR,
    rules VARCHAR[],
    status VARCHAR,
    transmitted_bytes BIGINT,
    policy_digest VARCHAR,
    body VARCHAR,
    body_bytes BIGINT,
    leaf_hash VARCHAR,
    release VARCHAR,
    shadow VARCHAR[],
    error_code VARCHAR,
    charges MAP(VARCHAR, STRUCT(
        tool_calls BIGINT, transmission_bytes BIGINT, simulation_runs BIGINT, simulated_seconds BIGINT
    )),
    event VARCHAR,
    actor VARCHAR,
    reason VARCHAR,
    extended BOOLEAN,
    records VARCHAR[],
    result_sha256 VARCHAR,
    client_terms STRUCT(client_id VARCHAR, name VARCHAR, read_only BOOLEAN, revoked BOOLEAN),
    grant_terms STRUCT(
        grant_id VARCHAR, client_id VARCHAR, parent_id VARCHAR,
        capabilities VARCHAR[], tasks VARCHAR[], resources VARCHAR[], transmission BOOLEAN,
        limits STRUCT(tool_calls BIGINT, transmission_bytes BIGINT, simulation_runs BIGINT),
        delegates VARCHAR[], on_behalf_of VARCHAR, require_user BOOLEAN,
        created_at VARCHAR, expires_at VARCHAR
    ),
    revoked_grants VARCHAR[],
    evidence STRUCT(
        record_id VARCHAR, experiment_id VARCHAR, revision_id VARCHAR, digest VARCHAR, runs BIGINT,
        job STRUCT(experiment STRUCT(task VARCHAR, name VARCHAR))
    )
);
COMMENT ON TABLE receipts IS 'Every decision and outcome, in order. Each column is derived from body.';
COMMENT ON COLUMN receipts.seq IS 'The position in the Merkle tree: from 0, with no gaps.';
COMMENT ON COLUMN receipts.recorded_at IS 'When the host wrote it, in UTC.';
COMMENT ON COLUMN receipts.kind IS 'call, outcome, approval, owner or system.';
COMMENT ON COLUMN receipts.client_id IS 'The client concerned; see the view clients.';
COMMENT ON COLUMN receipts.grant_id IS 'The grant concerned; see the view grants.';
COMMENT ON COLUMN receipts.operation_id IS 'The UUID of the request. Unique for one client only.';
COMMENT ON COLUMN receipts.tool IS 'The id of a tool, or the name of an action of the owner or a person.';
COMMENT ON COLUMN receipts.decision IS 'allow, deny or pending; null where no call was decided.';
COMMENT ON COLUMN receipts.rules IS 'The rules that forbade the call, withheld the result, or that a person decided on.';
COMMENT ON COLUMN receipts.status IS 'The status of the operation after this receipt.';
COMMENT ON COLUMN receipts.transmitted_bytes IS 'The size of the result that this receipt released to the client.';
COMMENT ON COLUMN receipts.policy_digest IS 'The rules in force; see policy_sets.';
COMMENT ON COLUMN receipts.body IS 'The receipt: one line of JSON, whose UTF-8 bytes are the Merkle leaf.';
COMMENT ON COLUMN receipts.body_bytes IS 'The length of body in UTF-8.';
COMMENT ON COLUMN receipts.leaf_hash IS 'SHA-256 of a zero byte and body, in hex: the receipt.hash of a reply.';
COMMENT ON COLUMN receipts.release IS 'allow or deny, where the release of a result was decided.';
COMMENT ON COLUMN receipts.shadow IS 'The @shadow rules that applied, and changed nothing.';
COMMENT ON COLUMN receipts.error_code IS 'The code of the error that the client was given.';
COMMENT ON COLUMN receipts.charges IS 'What this receipt adds to the usage of each grant. Negative returns a reservation; null is zero.';
COMMENT ON COLUMN receipts.event IS 'What happened, on system and approval receipts: started, restored, approved, lapsed and so on.';
COMMENT ON COLUMN receipts.actor IS 'Who acted: owner, person:NAME, client for its own cancel, or host.';
COMMENT ON COLUMN receipts.reason IS 'The reason that the actor gave.';
COMMENT ON COLUMN receipts.extended IS 'Whether an approval holds for this tool for the rest of the grant.';
COMMENT ON COLUMN receipts.records IS 'The records that the result names.';
COMMENT ON COLUMN receipts.result_sha256 IS 'The digest of the result, in hex.';
COMMENT ON COLUMN receipts.client_terms IS 'A client as it is after being enrolled or revoked; see the view clients.';
COMMENT ON COLUMN receipts.grant_terms IS 'The grant that this receipt creates; see the view grants.';
COMMENT ON COLUMN receipts.revoked_grants IS 'The grants that this receipt ends.';
COMMENT ON COLUMN receipts.evidence IS 'The count and digest of the simulation_runs that have this seq.';

CREATE TABLE checkpoints (
    size BIGINT,
    note VARCHAR,
    frontier BLOB
);
COMMENT ON TABLE checkpoints IS 'Signed heads of the Merkle tree, one for each time that receipts were added.';
COMMENT ON COLUMN checkpoints.size IS 'The checkpoint covers the receipts with a seq below this.';
COMMENT ON COLUMN checkpoints.note IS 'A C2SP signed note: origin, size, root and an Ed25519 signature.';
COMMENT ON COLUMN checkpoints.frontier IS 'The roots of the full subtrees, largest first, 32 bytes each. They hash to the signed root.';

CREATE TABLE policy_sets (
    digest VARCHAR,
    seq BIGINT,
    document VARCHAR
);
COMMENT ON TABLE policy_sets IS 'Every set of rules that has been in force.';
COMMENT ON COLUMN policy_sets.digest IS 'SHA-256 of document, in hex: the policy_digest of receipts.';
COMMENT ON COLUMN policy_sets.seq IS 'The first receipt that names this set.';
COMMENT ON COLUMN policy_sets.document IS 'The rules, the schema and the tools: all that is needed to decide again.';

CREATE TABLE simulation_runs (
    seq BIGINT,
    client_id VARCHAR,
    operation_id VARCHAR,
    run_index BIGINT,
    cell BIGINT,
    success BOOLEAN,
    failure VARCHAR,
    final_error_m DOUBLE,
    time_to_reach_s DOUBLE,
    first_contact_s DOUBLE,
    peak_torque_nm DOUBLE,
    hold_torque_nm DOUBLE,
    saturation_fraction DOUBLE,
    final_qpos DOUBLE[],
    final_tip DOUBLE[],
    final_object DOUBLE[],
    goal DOUBLE[],
    start_qpos DOUBLE[],
    mass_scale DOUBLE,
    friction_scale DOUBLE,
    damping_scale DOUBLE,
    encoder_offset_rad DOUBLE[],
    payload_kg DOUBLE,
    command_delay_s DOUBLE,
    object_start DOUBLE[],
    swept MAP(VARCHAR, DOUBLE),
    body VARCHAR
);
COMMENT ON TABLE simulation_runs IS 'Every finished run. An unstable run has null for each measurement.';
COMMENT ON COLUMN simulation_runs.seq IS 'The receipt whose evidence covers this run.';
COMMENT ON COLUMN simulation_runs.client_id IS 'The client that started the batch.';
COMMENT ON COLUMN simulation_runs.operation_id IS 'The operation that ran the batch.';
COMMENT ON COLUMN simulation_runs.run_index IS 'The number of the run in its batch, from 0.';
COMMENT ON COLUMN simulation_runs.cell IS 'The cell of the sweep; 0 without one.';
COMMENT ON COLUMN simulation_runs.success IS 'Whether the arm did the task.';
COMMENT ON COLUMN simulation_runs.failure IS 'missed, contact or unstable; null for a success.';
COMMENT ON COLUMN simulation_runs.final_error_m IS 'The distance from the goal at the end.';
COMMENT ON COLUMN simulation_runs.time_to_reach_s IS 'When the goal was reached, if it was.';
COMMENT ON COLUMN simulation_runs.first_contact_s IS 'When the arm first touched what it should not, if it did.';
COMMENT ON COLUMN simulation_runs.peak_torque_nm IS 'The largest torque at any joint.';
COMMENT ON COLUMN simulation_runs.hold_torque_nm IS 'The mean torque of the hardest-working joint in the last 0.25 s.';
COMMENT ON COLUMN simulation_runs.saturation_fraction IS 'The share of the run in which some servo was at its torque limit.';
COMMENT ON COLUMN simulation_runs.final_qpos IS 'The joint angles at the end, in radians.';
COMMENT ON COLUMN simulation_runs.final_tip IS 'Where the tip truly is at the end: x, y, z in metres.';
COMMENT ON COLUMN simulation_runs.final_object IS 'Where the object is at the end, in a task that has one.';
COMMENT ON COLUMN simulation_runs.goal IS 'The goal: x, y, z in metres.';
COMMENT ON COLUMN simulation_runs.start_qpos IS 'The joint angles at the start, in radians.';
COMMENT ON COLUMN simulation_runs.mass_scale IS 'The factor drawn for the masses.';
COMMENT ON COLUMN simulation_runs.friction_scale IS 'The factor drawn for friction.';
COMMENT ON COLUMN simulation_runs.damping_scale IS 'The factor drawn for damping.';
COMMENT ON COLUMN simulation_runs.encoder_offset_rad IS 'The error drawn for each encoder.';
COMMENT ON COLUMN simulation_runs.payload_kg IS 'The mass carried at the tip.';
COMMENT ON COLUMN simulation_runs.command_delay_s IS 'The delay between a command and its effect.';
COMMENT ON COLUMN simulation_runs.object_start IS 'Where the object starts, in a task that has one.';
COMMENT ON COLUMN simulation_runs.swept IS 'The swept values of this cell, by name.';
COMMENT ON COLUMN simulation_runs.body IS 'The run as one line of JSON, which the digest covers. The other columns are derived from it.';

-- The usual questions. Views read only columns that verification checks, and need no extension.

CREATE VIEW clients AS
SELECT
    client_terms.client_id AS client_id,
    arg_max(client_terms.name, seq) AS name,
    arg_max(coalesce(client_terms.read_only, false), seq) AS read_only,
    min(recorded_at) AS enrolled_at,
    min(recorded_at) FILTER (client_terms.revoked) AS revoked_at
FROM receipts
WHERE client_terms.client_id IS NOT NULL
GROUP BY 1;
COMMENT ON VIEW clients IS 'Each client, with its name.';

CREATE VIEW grants AS
WITH made AS (
    SELECT seq, unnest(grant_terms) FROM receipts WHERE grant_terms.grant_id IS NOT NULL
), ended AS (
    SELECT grant_id, min(recorded_at) AS revoked_at
    FROM (SELECT unnest(revoked_grants) AS grant_id, recorded_at FROM receipts)
    GROUP BY grant_id
)
SELECT
    grant_id, client_id, clients.name AS client, parent_id,
    coalesce(capabilities, []) AS capabilities,
    coalesce(tasks, []) AS tasks,
    coalesce(resources, []) AS resources,
    coalesce(transmission, false) AS transmission,
    coalesce(limits.tool_calls, 0) AS tool_calls_limit,
    coalesce(limits.transmission_bytes, 0) AS transmission_bytes_limit,
    coalesce(limits.simulation_runs, 0) AS simulation_runs_limit,
    coalesce(delegates, []) AS delegates,
    on_behalf_of,
    coalesce(require_user, false) AS require_user,
    CAST(created_at AS TIMESTAMP) AS created_at,
    CAST(expires_at AS TIMESTAMP) AS expires_at,
    ended.revoked_at,
    seq
FROM made LEFT JOIN ended USING (grant_id) LEFT JOIN clients USING (client_id);
COMMENT ON VIEW grants IS 'The terms of each grant and sub-grant, and when it was revoked.';

CREATE VIEW grant_usage AS
WITH used AS (
    SELECT
        grant_id,
        sum(charge.tool_calls) AS tool_calls,
        sum(charge.transmission_bytes) AS transmission_bytes,
        sum(charge.simulation_runs) AS simulation_runs,
        sum(charge.simulated_seconds) AS simulated_seconds
    FROM (SELECT unnest(map_keys(charges)) AS grant_id, unnest(map_values(charges)) AS charge FROM receipts)
    GROUP BY grant_id
)
SELECT
    grant_id, client_id, client, parent_id,
    CAST(coalesce(tool_calls, 0) AS BIGINT) AS tool_calls, tool_calls_limit,
    CAST(coalesce(transmission_bytes, 0) AS BIGINT) AS transmission_bytes, transmission_bytes_limit,
    CAST(coalesce(simulation_runs, 0) AS BIGINT) AS simulation_runs, simulation_runs_limit,
    CAST(coalesce(simulated_seconds, 0) AS BIGINT) AS simulated_seconds,
    expires_at, revoked_at
FROM grants LEFT JOIN used USING (grant_id);
COMMENT ON VIEW grant_usage IS 'What each grant has used, with its sub-grants, beside its limits.';

CREATE VIEW denials_by_rule AS
SELECT
    rule,
    count(*) FILTER (decision = 'deny') AS denials,
    count(*) FILTER (release = 'deny') AS withheld,
    count(*) FILTER (kind = 'approval') AS not_approved,
    count(DISTINCT client_id) AS clients,
    list_sort(list(DISTINCT tool)) AS tools,
    min(recorded_at) AS first_at,
    max(recorded_at) AS last_at
FROM (
    SELECT
        unnest(CASE WHEN len(rules) > 0 THEN rules ELSE [concat('(', error_code, ')')] END) AS rule,
        decision, release, kind, client_id, tool, recorded_at
    FROM receipts
    WHERE decision = 'deny' OR release = 'deny' OR (kind = 'approval' AND status = 'denied')
)
GROUP BY rule
ORDER BY denials DESC, rule;
COMMENT ON VIEW denials_by_rule IS 'For each rule: calls denied, results withheld, and approvals refused or lapsed. Where no rule applied, the error code in brackets.';

CREATE VIEW disclosures AS
SELECT
    seq, recorded_at, client_id, clients.name AS client, grant_id, operation_id, tool,
    transmitted_bytes, records, result_sha256
FROM receipts LEFT JOIN clients USING (client_id)
WHERE release = 'allow' OR transmitted_bytes > 0;
COMMENT ON VIEW disclosures IS 'Each result that was released: to whom, how large, and which records it names.';

CREATE VIEW approvals AS
SELECT
    seq, recorded_at, actor, event, rules, reason, extended,
    client_id, clients.name AS client, grant_id, operation_id, tool
FROM receipts LEFT JOIN clients USING (client_id)
WHERE kind = 'approval';
COMMENT ON VIEW approvals IS 'Who approved, denied or answered what, and what lapsed.';

CREATE VIEW operation_timeline AS
SELECT
    operation_id, client_id, clients.name AS client, seq, recorded_at, kind, tool,
    decision, release, status, rules, error_code, event, actor
FROM receipts LEFT JOIN clients USING (client_id)
WHERE operation_id IS NOT NULL
ORDER BY seq;
COMMENT ON VIEW operation_timeline IS 'The steps of each operation, in order. Filter by operation_id.';

CREATE VIEW unknown_outcomes AS
SELECT seq, recorded_at, client_id, clients.name AS client, grant_id, operation_id, tool, error_code
FROM receipts LEFT JOIN clients USING (client_id)
WHERE status = 'unknown' AND kind = 'outcome';
COMMENT ON VIEW unknown_outcomes IS 'Effects that were sent and may or may not have happened. None is sent again.';

CREATE VIEW simulation_success AS
WITH batches AS (
    SELECT seq, evidence.experiment_id AS experiment_id, evidence.job.experiment AS experiment
    FROM receipts
    WHERE evidence.digest IS NOT NULL
)
SELECT
    experiment_id,
    arg_max(experiment.name, seq) AS name,
    arg_max(experiment.task, seq) AS task,
    count(DISTINCT seq) AS batches,
    count(run_index) AS runs,
    count(*) FILTER (success) AS successes,
    avg(CAST(success AS INTEGER)) AS success_rate,
    median(final_error_m) AS median_error_m
FROM batches LEFT JOIN simulation_runs USING (seq)
GROUP BY experiment_id;
COMMENT ON VIEW simulation_success IS 'For each experiment, over all its revisions: how often the arm did the task.';
