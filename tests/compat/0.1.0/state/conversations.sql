-- The conversation store as this release's daemon wrote it.
BEGIN TRANSACTION;
CREATE TABLE conversations (
        id INTEGER PRIMARY KEY,
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        system TEXT,
        revision INTEGER NOT NULL, -- random, and drawn again at every change
        fork_id TEXT,              -- of the request that made it, so that a repeat does nothing
        UNIQUE (owner, name)
    );
INSERT INTO "conversations" VALUES(1,'uid:1000','reasoning',NULL,1013006216543429169,NULL);
INSERT INTO "conversations" VALUES(2,'uid:1000','tools','You can call weather(city).',7337646388281036873,NULL);
INSERT INTO "conversations" VALUES(3,'uid:1000','empty, with a naïve/name',NULL,7933788884659068058,NULL);
INSERT INTO "conversations" VALUES(4,'uid:1000','cleared','Be brief.',2057499923765236429,NULL);
INSERT INTO "conversations" VALUES(5,'uid:1000','fork','You can call weather(city).',7459286513031701747,'f');
CREATE TABLE messages (
        id INTEGER PRIMARY KEY,    -- gives the order
        conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
        role TEXT NOT NULL,
        content TEXT NOT NULL,
        turn_id TEXT,              -- on a reply: the client's id for the turn,
        result TEXT,               -- and as JSON, what a repeat of it is told
        UNIQUE (conversation, turn_id)
    );
INSERT INTO "messages" VALUES(1,1,'user','Think first.',NULL,NULL);
INSERT INTO "messages" VALUES(2,1,'assistant','c','thought','{"ticket":{"fingerprint":"7c320a352ccad87dafe83095f28da39f","prompt":[],"prompt_characters":43,"seed":7,"max_tokens":2016,"revision":2388953268375384800},"finished":{"type":"finished","id":1,"last":{"type":"chunk","id":1,"text":"c","tokens":[260,261,274,262],"logprobs":[{"token":260,"logprob":-7.292152404785156,"top":{"221":-3.4616875648498535}},{"token":261,"logprob":-5.444912910461426,"top":{"95":-3.2756567001342773}},{"token":274,"logprob":-5.723954677581787,"top":{"140":-2.9637792110443115}},{"token":262,"logprob":-5.7054009437561035,"top":{"117":-3.5231733322143555}}],"reasoning":"ab"},"finish_reason":"eos","usage":{"prompt_tokens":32,"prompt_characters":43,"cached_tokens":0,"generated_tokens":4,"queue_ms":4.3292780000001585,"prefill_ms":4.526276999968104,"decode_ms":1.520801999959076},"resources":{"before":{"pid":13028,"cpu_ms":219.74304800000002,"memory_bytes":37421056},"after":{"pid":13028,"cpu_ms":224.169376,"memory_bytes":38105088}}}}');
INSERT INTO "messages" VALUES(3,1,'user','Think again.',NULL,NULL);
INSERT INTO "messages" VALUES(4,1,'assistant','','cut short','{"ticket":{"fingerprint":"7c320a352ccad87dafe83095f28da39f","prompt":[],"prompt_characters":81,"seed":7,"max_tokens":2,"revision":7443048741432570453},"finished":{"type":"finished","id":1,"last":{"type":"chunk","id":1,"text":"","tokens":[260,261],"reasoning":"ab"},"finish_reason":"length","usage":{"prompt_tokens":63,"prompt_characters":81,"cached_tokens":31,"generated_tokens":2,"queue_ms":2.4966919999087622,"prefill_ms":2.205335000098785,"decode_ms":0.3581919999078309},"resources":{"before":{"pid":13028,"cpu_ms":224.66121700000002,"memory_bytes":38109184},"after":{"pid":13028,"cpu_ms":226.48300300000002,"memory_bytes":38162432}}}}');
INSERT INTO "messages" VALUES(5,2,'user','Is it raining in Oslo?',NULL,NULL);
INSERT INTO "messages" VALUES(6,2,'assistant','<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>','call','{"ticket":{"fingerprint":"7c320a352ccad87dafe83095f28da39f","prompt":[],"prompt_characters":100,"seed":7,"max_tokens":1971,"revision":6164259513568666056},"finished":{"type":"finished","id":1,"last":{"type":"chunk","id":1,"text":"<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>","tokens":[275,13,126,37,113,260,112,264,37,61,259,37,122,264,260,119,270,117,37,47,259,37,260,117,106,120,112,264,113,119,118,37,61,259,126,37,262,108,119,124,37,61,259,37,82,118,266,267,37,128,128,13,276]},"finish_reason":"eos","usage":{"prompt_tokens":77,"prompt_characters":100,"cached_tokens":2,"generated_tokens":53,"queue_ms":331.5315350000674,"prefill_ms":71.6645409999046,"decode_ms":0.7733200000075158},"resources":{"before":{"pid":13028,"cpu_ms":226.719387,"memory_bytes":38162432},"after":{"pid":13028,"cpu_ms":268.593868,"memory_bytes":45297664}}}}');
INSERT INTO "messages" VALUES(7,2,'user','<tool_response>
Rain
</tool_response>',NULL,NULL);
INSERT INTO "messages" VALUES(8,2,'assistant','Yes','result','{"ticket":{"fingerprint":"7c320a352ccad87dafe83095f28da39f","prompt":[],"prompt_characters":237,"seed":7,"max_tokens":1862,"revision":8610042594758269275},"finished":{"type":"finished","id":1,"last":{"type":"chunk","id":1,"text":"Yes","tokens":[92,264,118]},"finish_reason":"eos","usage":{"prompt_tokens":186,"prompt_characters":237,"cached_tokens":75,"generated_tokens":3,"queue_ms":5.482911999934004,"prefill_ms":6.243978000043171,"decode_ms":0.10575800001788593},"resources":{"before":{"pid":13028,"cpu_ms":268.993107,"memory_bytes":45297664},"after":{"pid":13028,"cpu_ms":274.473942,"memory_bytes":45383680}}}}');
INSERT INTO "messages" VALUES(9,5,'user','Is it raining in Oslo?',NULL,NULL);
INSERT INTO "messages" VALUES(10,5,'assistant','<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>',NULL,NULL);
INSERT INTO "messages" VALUES(11,5,'user','<tool_response>
Rain
</tool_response>',NULL,NULL);
INSERT INTO "messages" VALUES(12,5,'assistant','Yes',NULL,NULL);
INSERT INTO "messages" VALUES(13,5,'user','It''s 4 °C 🌧',NULL,NULL);
INSERT INTO "messages" VALUES(14,5,'assistant','Très','stopped','{"ticket":{"fingerprint":"7c320a352ccad87dafe83095f28da39f","prompt":[],"prompt_characters":276,"seed":7,"max_tokens":1825,"revision":8348029386009668962},"finished":{"type":"finished","id":1,"last":{"type":"chunk","id":1,"text":"Très","tokens":[87,117,198,171,118,259,105,117,267,108,263]},"finish_reason":"stop_string","usage":{"prompt_tokens":223,"prompt_characters":276,"cached_tokens":184,"generated_tokens":11,"queue_ms":5.826455000033093,"prefill_ms":11.683959000038158,"decode_ms":0.32915699989644054},"resources":{"before":{"pid":13028,"cpu_ms":274.816004,"memory_bytes":45383680},"after":{"pid":13028,"cpu_ms":280.46586700000006,"memory_bytes":45453312}},"stop_string":" froid"}}');
COMMIT;
PRAGMA application_id = 1280202585;
PRAGMA user_version = 1;
