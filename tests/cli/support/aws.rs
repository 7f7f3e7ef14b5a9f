//! An account in the emulator, with the queues `jobs` and `dead`, the table `limits` and a bucket.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::emulator::EMULATOR;
use super::{Api, Dir, Hit, RUNTIME, Reply, Value, json};

pub static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
    reqwest::Client::builder()
        .no_proxy()
        .pool_max_idle_per_host(0)
        .build()
        .unwrap()
});

pub struct Aws {
    /// The emulator takes a key of twelve digits for the number of its account.
    key: String,
    /// Buckets' names are shared by all accounts, so each has its own.
    pub bucket: String,
}

impl Aws {
    pub fn start() -> Aws {
        static ACCOUNTS: AtomicU64 = AtomicU64::new(100_000_000_000);
        let key = ACCOUNTS.fetch_add(1, Ordering::Relaxed).to_string();
        let aws = Aws {
            bucket: format!("results-{key}"),
            key,
        };
        aws.sqs("CreateQueue", json!({"QueueName": "dead"}));
        let policy = json!({"deadLetterTargetArn": aws.attributes("dead")["QueueArn"], "maxReceiveCount": 20});
        aws.sqs(
            "CreateQueue",
            json!({"QueueName": "jobs", "Attributes": {"RedrivePolicy": policy.to_string()}}),
        );
        let key = json!([{"AttributeName": "pk", "KeyType": "HASH"}]);
        let types = json!([{"AttributeName": "pk", "AttributeType": "S"}]);
        aws.dynamodb(
            "CreateTable",
            json!({"TableName": "limits", "KeySchema": key, "AttributeDefinitions": types, "BillingMode": "PAY_PER_REQUEST"}),
        );
        aws.s3(reqwest::Method::PUT, "", Vec::new());
        aws.tag(json!({"drainer:results": "none"}));
        aws
    }

    fn signed(&self, service: &str) -> String {
        let scope = format!("{}/20260101/us-east-1/{service}/aws4_request", self.key);
        format!("AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature=0")
    }

    /// A call to the bucket.
    fn s3(&self, method: reqwest::Method, target: &str, body: Vec<u8>) -> Vec<u8> {
        let request = CLIENT
            .request(method, format!("{}/{}{target}", self.url(), self.bucket))
            .header("authorization", self.signed("s3"));
        RUNTIME.block_on(async {
            let reply = request.body(body).send().await.unwrap();
            reply
                .error_for_status()
                .unwrap()
                .bytes()
                .await
                .unwrap()
                .into()
        })
    }

    /// An object, or with a target such as `?uploads`, a listing.
    pub fn get(&self, target: &str) -> Vec<u8> {
        self.s3(reqwest::Method::GET, &format!("/{target}"), Vec::new())
    }

    pub fn put(&self, key: &str, body: impl Into<Vec<u8>>) {
        self.s3(reqwest::Method::PUT, &format!("/{key}"), body.into());
    }

    pub fn url(&self) -> &str {
        &EMULATOR.url
    }

    /// As [`Dir::of`], and pointed at the queue `jobs`.
    pub fn dir(&self, api: &Api, jobs: &str) -> Dir {
        Dir::of(api, jobs)
            .with("AWS_ENDPOINT_URL", self.url())
            .with("AWS_ACCESS_KEY_ID", &self.key)
            .with("DRAINER_QUEUE", "jobs")
            .with("DRAINER_POLL_WAIT", "1s")
    }

    /// A way to the emulator on which `intercept` may answer in its place.
    pub fn behind(&self, intercept: impl Fn(&Hit) -> Option<Reply> + Send + Sync + 'static) -> Api {
        let url = self.url().to_owned();
        Api::start(move |hit| intercept(hit).unwrap_or_else(|| Reply::from(&url)))
    }

    fn call(&self, service: &str, target: String, request: Value) -> Value {
        let request = CLIENT
            .post(self.url())
            .body(request.to_string())
            .header("x-amz-target", &target);
        let request = request
            .header("content-type", "application/x-amz-json-1.0")
            .header("authorization", self.signed(service));
        let (status, text) = RUNTIME.block_on(async {
            let reply = request.send().await.unwrap();
            (reply.status(), reply.text().await.unwrap())
        });
        assert!(status.is_success(), "{target}: {text}");
        serde_json::from_str(&text).unwrap_or_default()
    }

    pub fn sqs(&self, action: &str, request: Value) -> Value {
        self.call("sqs", format!("AmazonSQS.{action}"), request)
    }

    pub fn secrets(&self, action: &str, request: Value) {
        self.call(
            "secretsmanager",
            format!("secretsmanager.{action}"),
            request,
        );
    }

    pub fn dynamodb(&self, action: &str, request: Value) -> Value {
        self.call("dynamodb", format!("DynamoDB_20120810.{action}"), request)
    }

    /// Calls `action` on the queue of this name.
    pub fn on(&self, queue: &str, action: &str, mut request: Value) -> Value {
        request["QueueUrl"] =
            self.sqs("GetQueueUrl", json!({"QueueName": queue}))["QueueUrl"].take();
        self.sqs(action, request)
    }

    pub fn attributes(&self, queue: &str) -> Value {
        self.on(
            queue,
            "GetQueueAttributes",
            json!({"AttributeNames": ["All"]}),
        )["Attributes"]
            .take()
    }

    pub fn send(&self, body: impl ToString) {
        self.on(
            "jobs",
            "SendMessage",
            json!({"MessageBody": body.to_string()}),
        );
    }

    pub fn tag(&self, tags: Value) {
        self.on("jobs", "TagQueue", json!({"Tags": tags}));
    }

    /// Visible, in flight and delayed.
    pub fn counts(&self, queue: &str) -> [u64; 3] {
        let found = self.attributes(queue);
        ["", "NotVisible", "Delayed"].map(|kind| {
            found[format!("ApproximateNumberOfMessages{kind}")]
                .as_str()
                .unwrap()
                .parse()
                .unwrap()
        })
    }

    pub fn receive_all(&self, queue: &str) -> Vec<Value> {
        let ask = json!({"MaxNumberOfMessages": 10, "MessageAttributeNames": ["All"]});
        let batch = || {
            self.on(queue, "ReceiveMessage", ask.clone())["Messages"]
                .as_array()
                .filter(|it| !it.is_empty())
                .cloned()
        };
        std::iter::from_fn(batch).flatten().collect()
    }
}
