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
