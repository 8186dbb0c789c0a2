-- An erased receipt has a remnant in place of its body.

ALTER TABLE receipts ADD COLUMN remnant VARCHAR;
COMMENT ON COLUMN receipts.remnant IS 'What stays of an erased receipt, as one line of JSON; else null. Its body is then null, and its columns are derived from this.';

ALTER TABLE archive_info ADD COLUMN erasures_from BIGINT;
COMMENT ON COLUMN archive_info.erasures_from IS 'The erased receipts below this seq have been carried out in this file. Null is 0.';

ALTER TABLE checkpoints ADD COLUMN seen_at TIMESTAMP;
COMMENT ON COLUMN checkpoints.seen_at IS 'In a mirror: when its keeper first saw this checkpoint, by their own clock, in UTC. Else null. It is not signed.';

COMMENT ON COLUMN receipts.result_sha256 IS 'The digest of the result, in hex; under salt_results, of a secret salt and the result.';

-- What a review asks. These views also read bodies and policy sets, with DuckDB's JSON functions.

CREATE VIEW rule_changes AS
WITH role_sets AS (
    SELECT seq, recorded_at, event, json_extract(body, '$.detail.arguments.files') AS texts
    FROM receipts WHERE event = 'roles_loaded' AND body IS NOT NULL
), adopted AS (
    SELECT seq, recorded_at, event, policy_digest, lag(policy_digest) OVER (ORDER BY seq) AS previous_digest
    FROM receipts
    WHERE kind = 'system' AND policy_digest IS NOT NULL AND release IS NULL
    UNION ALL
    SELECT seq, recorded_at, event, sha256(texts), coalesce(lag(sha256(texts)) OVER (ORDER BY seq), '') FROM role_sets
), changed AS (
    -- An action's receipt comes after those that it caused.
    SELECT adopted.*, CASE
        WHEN event = 'started' OR (event = 'roles_loaded' AND NOT coalesce(tool = 'reload_roles' AND acts.seq = adopted.seq + 1, false))
        THEN 'host' ELSE actor
    END AS actor,
    CASE WHEN event = 'policy_approved' THEN coalesce('person:' || nullif(proposer, 'owner'), proposer) END AS proposed_by
    FROM adopted ASOF LEFT JOIN (
        SELECT seq, actor, tool, json_extract_string(body, '$.detail.arguments.proposed_by') AS proposer
        FROM receipts WHERE kind = 'owner'
    ) AS acts ON adopted.seq < acts.seq
    WHERE policy_digest IS DISTINCT FROM previous_digest
), files AS (
    SELECT digest, unnest(map_keys(texts)) AS file, unnest(map_values(texts)) AS text
    FROM (
        SELECT digest, CAST(texts AS MAP(VARCHAR, VARCHAR)) AS texts
        FROM (SELECT digest, json_extract(document, '$.files') AS texts FROM policy_sets UNION SELECT sha256(texts), texts FROM role_sets)
    )
), sources AS (
    -- With the comments gone, a rule ends at a semicolon that is outside a string.
    SELECT digest, file, unnest(regexp_extract_all(
        regexp_replace(text, '("(?:[^"\\]|\\.)*")|//[^\n]*', '\1', 'gs'),
        '(?s)@(?:"(?:[^"\\]|\\.)*"|[^;"])*;'
    )) AS text
    FROM files WHERE NOT ends_with(file, '.toml')
), rules AS (
    SELECT
        digest, file, text,
        regexp_extract(text, '(?s)^(?:"(?:[^"\\]|\\.)*"|[^"])*?@\s*id\s*\(\s*"((?:[^"\\]|\\.)*)"', 1) AS rule,
        regexp_extract_all(text, '(?s)"(?:[^"\\]|\\.)*"|\w+|\S') AS words
    FROM sources
    UNION ALL
    SELECT digest, file, text, file, [text] FROM files WHERE ends_with(file, '.toml')
), earlier AS (
    SELECT seq, rules.* FROM changed JOIN rules ON digest = previous_digest
), later AS (
    SELECT seq, rules.* FROM changed JOIN rules ON digest = policy_digest
)
SELECT
    seq, recorded_at, actor, proposed_by, event, rule,
    CASE WHEN earlier.text IS NULL THEN 'added' WHEN later.text IS NULL THEN 'removed' ELSE 'changed' END AS change,
    coalesce(later.file, earlier.file) AS file,
    earlier.text AS before, later.text AS after,
    previous_digest IS NULL AS is_first, CASE WHEN event <> 'roles_loaded' THEN policy_digest END AS policy_digest
FROM earlier FULL JOIN later USING (seq, rule) JOIN changed USING (seq)
WHERE earlier.words IS DISTINCT FROM later.words
ORDER BY seq, rule;
COMMENT ON VIEW rule_changes IS 'Each rule that was added, removed or changed, other than in its comments or layout: when, by whom, and its text. tallies.toml and patterns.toml each count as one.';

CREATE VIEW access_changes AS
WITH acts AS NOT MATERIALIZED (
    SELECT *, grant_terms IS NOT NULL AND len(revoked_grants) > 0 AS renews
    FROM receipts
    WHERE kind <> 'call'
), changes AS (
    SELECT
        seq, recorded_at, actor, tool,
        CASE WHEN client_terms.revoked THEN 'client_revoked' ELSE 'client_enrolled' END AS change,
        client_terms.client_id AS client_id
    FROM acts WHERE client_terms IS NOT NULL
    UNION ALL BY NAME
    SELECT
        seq, recorded_at, CASE WHEN kind = 'outcome' THEN 'client' ELSE actor END AS actor, tool,
        CASE WHEN renews THEN 'renewed' WHEN grant_terms.parent_id IS NULL THEN 'granted' ELSE 'sub_granted' END AS change,
        grant_terms.grant_id AS grant_id,
        CASE WHEN renews THEN revoked_grants[1] END AS replaces
    FROM acts WHERE grant_terms IS NOT NULL
    UNION ALL BY NAME
    -- A renewal lists the grant that it replaces, and then that one's sub-grants.
    SELECT
        seq, recorded_at, actor, tool,
        CASE WHEN renews THEN 'ended_by_renewal' ELSE 'revoked' END AS change,
        unnest(CASE WHEN renews THEN revoked_grants[2:] ELSE revoked_grants END) AS grant_id
    FROM acts WHERE len(revoked_grants) > 0
    UNION ALL BY NAME
    SELECT seq, recorded_at, actor, tool, CASE WHEN extended THEN 'approval_extended' ELSE 'consented' END AS change, grant_id,
        CASE WHEN NOT extended THEN nullif(regexp_extract(actor, '(?s)^person:(.*)', 1), '') END AS person,
        json_extract_string(body, '$.detail.arguments.offer') AS offer,
        json_extract_string(body, '$.detail.arguments.application') AS application
    FROM acts WHERE extended OR (tool = 'consent' AND status = 'succeeded')
    UNION ALL BY NAME
    SELECT seq, recorded_at, 'host' AS actor, event AS change FROM acts WHERE event = 'owner_credential_issued'
    UNION ALL BY NAME
    SELECT
        seq, recorded_at, actor, tool,
        CASE tool
            WHEN 'add_person' THEN 'person_added'
            WHEN 'remove_person' THEN 'person_removed'
            WHEN 'reissue_credential' THEN 'credential_reissued'
            WHEN 'set_groups' THEN 'groups_set'
            WHEN 'set_email' THEN 'email_set'
            WHEN 'set_roles' THEN 'roles_set'
            WHEN 'end_sign_in' THEN 'sign_in_ended'
        END AS change,
        coalesce(json_extract_string(body, '$.detail.person.name'), json_extract_string(body, '$.detail.arguments.name')) AS person,
        CAST(json_extract(body, '$.detail.person.groups') AS VARCHAR[]) AS groups,
        CAST(json_extract(body, '$.detail.arguments.roles') AS VARCHAR[]) AS roles
    FROM acts
    WHERE kind = 'owner' AND status = 'succeeded' AND change IS NOT NULL
)
SELECT
    changes.seq, recorded_at, actor, change, tool,
    clients.client_id, clients.name AS client, grant_id, parent_id, replaces, capabilities, expires_at,
    coalesce(person, on_behalf_of) AS person, groups, roles, offer, application
FROM changes
LEFT JOIN grants USING (grant_id)
LEFT JOIN clients ON clients.client_id = coalesce(changes.client_id, grants.client_id)
ORDER BY changes.seq, change, grants.seq;
COMMENT ON VIEW access_changes IS 'Each client, grant and person that was given or lost access, and by whom. A renewal is one change, and no revocation.';

CREATE VIEW configuration_changes AS
WITH configured AS (
    SELECT seq, recorded_at, actor, settings, lag(settings) OVER (ORDER BY seq) AS previous
    FROM (
        SELECT *, CAST(json_extract(coalesce(body, remnant), '$.detail.configuration') AS MAP(VARCHAR, JSON)) AS settings
        FROM receipts WHERE event = 'configured'
    )
), compared AS (
    SELECT seq, recorded_at, actor, setting, previous[setting] AS earlier, settings[setting] AS later
    FROM configured, unnest(list_distinct(list_concat(map_keys(settings), map_keys(previous)))) AS names (setting)
)
SELECT
    seq, recorded_at, actor, setting,
    CASE WHEN earlier IS NULL THEN 'added' WHEN later IS NULL THEN 'removed' ELSE 'changed' END AS change,
    json_extract_string(earlier, '$') AS before, json_extract_string(later, '$') AS after
FROM compared
WHERE earlier IS DISTINCT FROM later
ORDER BY seq, setting;
COMMENT ON VIEW configuration_changes IS 'Each setting that came into force, changed or went. The first receipt adds them all.';

CREATE VIEW outbound AS
WITH sent AS (
    SELECT
        seq, recorded_at, client_id, grant_id, operation_id, tool, split_part(tool, '.', 1) AS domain,
        json_transform(body, '{"facts": {"input": "JSON", "user": {"id": "VARCHAR"}, "urls": [{"host": "VARCHAR"}], "emails": [{"address": "VARCHAR", "domain": "VARCHAR"}]}}').facts AS facts
    FROM receipts WHERE decision = 'allow'
), places AS (
    SELECT *, unnest(list_distinct(list_concat(
        -- Any later built-in domain has an underscore, which no upstream's name has.
        CASE WHEN NOT regexp_matches(domain, '_|^(tasks|experiments|simulation|evidence|artifacts|grants|people|broker)$')
            THEN [{'kind': 'upstream', 'destination': domain}] END,
        [{'kind': 'domain', 'destination': url.host} FOR url IN facts.urls],
        [{'kind': 'domain', 'destination': email.domain} FOR email IN facts.emails],
        [{'kind': 'address', 'destination': email.address} FOR email IN facts.emails]
    ))) AS place
    FROM sent
)
SELECT
    seq, recorded_at, place.kind AS kind, place.destination AS destination,
    client_id, clients.name AS client, grant_id, operation_id, tool, facts.user.id AS user_id,
    facts.input AS arguments, coalesce(status, 'running') AS status
FROM places
LEFT JOIN (SELECT client_id, operation_id, status FROM receipts WHERE kind = 'outcome') USING (client_id, operation_id)
LEFT JOIN clients USING (client_id);
COMMENT ON VIEW outbound IS 'Each admitted call, once for the upstream, each domain and each mail address that it went to, with its arguments. An erased call keeps only its upstream.';

CREATE VIEW refusals AS
SELECT
    seq, first_at, last_at, via, code, count AS requests, caller, clients.name AS client, addresses, tools
FROM (
    SELECT seq, unnest(json_transform(
        json_extract(body, '$.detail.refused'),
        '[{"via": "VARCHAR", "code": "VARCHAR", "caller": "VARCHAR", "first_at": "TIMESTAMP", "last_at": "TIMESTAMP", "count": "BIGINT", "addresses": "VARCHAR[]", "tools": "VARCHAR[]"}]'
    ), recursive := true)
    FROM receipts WHERE event = 'refused'
) LEFT JOIN clients ON client_id = caller;
COMMENT ON VIEW refusals IS 'Requests that were refused before any call was decided, counted by way in, error code and caller.';

-- What a simulation needs in order to be run again from the record alone.

CREATE TABLE simulation_models (digest VARCHAR, seq BIGINT, document VARCHAR);
COMMENT ON TABLE simulation_models IS 'Every model and learned controller that evidence used, once.';
COMMENT ON COLUMN simulation_models.digest IS 'The model_digest or controller_digest of that evidence.';
COMMENT ON COLUMN simulation_models.seq IS 'The receipt that it came with.';
COMMENT ON COLUMN simulation_models.document IS 'One line of JSON, with its files in base64.';

ALTER TABLE simulation_runs ADD COLUMN tracking_error_rad DOUBLE[];
COMMENT ON COLUMN simulation_runs.tracking_error_rad IS 'Under joint waypoints: the RMS distance of each joint from them.';
COMMENT ON COLUMN simulation_runs.failure IS 'missed, not_released, dropped, not_grasped, contact, invalid_action or unstable; null for a success.';
