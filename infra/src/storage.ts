import {
  Duration,
  RemovalPolicies,
  RemovalPolicy,
  Validations,
  aws_dynamodb as dynamodb,
  aws_s3 as s3,
  aws_sqs as sqs,
} from 'aws-cdk-lib';
import type { Construct } from 'constructs';
import type { DrainerProps } from './props';

export const RESULTS_PREFIX = 'results';

export interface Queues {
  readonly queue: sqs.IQueue;
  readonly deadLetterQueue: sqs.IQueue;
  readonly urgentQueue?: sqs.IQueue;
  readonly resultsQueue?: sqs.IQueue;
}

export function createQueues(scope: Construct, props: DrainerProps): Queues {
  const encrypted = queueEncryption(props);
  const deadLetterQueue = props.deadLetterQueue ?? createQueue(scope, 'DeadLetters', encrypted);
  const jobQueue: sqs.QueueProps = {
    ...encrypted,
    // The worker counts attempts itself. This only stops a job that crashes it.
    deadLetterQueue: { queue: deadLetterQueue, maxReceiveCount: 20 },
  };
  return {
    queue: props.queue ?? createQueue(scope, 'Jobs', { ...jobQueue, queueName: props.queueName }),
    deadLetterQueue,
    urgentQueue: props.urgentQueue ? createQueue(scope, 'UrgentJobs', jobQueue) : undefined,
    resultsQueue: props.resultsQueue ? createResultsQueue(scope, encrypted) : undefined,
  };
}

function queueEncryption({ encryptionKey }: DrainerProps): sqs.QueueProps {
  return encryptionKey
    ? { encryption: sqs.QueueEncryption.KMS, encryptionMasterKey: encryptionKey }
    : { encryption: sqs.QueueEncryption.SQS_MANAGED };
}

/** Outlives the stack, with its messages and its TLS policy. Only a failed first deploy deletes it. */
function createQueue(scope: Construct, id: string, props: sqs.QueueProps): sqs.IQueue {
  const queue = new sqs.Queue(scope, id, {
    enforceSSL: true,
    retentionPeriod: Duration.days(14),
    ...props,
  });
  RemovalPolicies.of(queue).apply(RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE);
  return queue;
}

function createResultsQueue(scope: Construct, props: sqs.QueueProps): sqs.IQueue {
  const queue = createQueue(scope, 'ResultMessages', props);
  Validations.of(queue).acknowledge({
    id: 'AwsSolutions-SQS3',
    reason: 'The bucket keeps every result, and an alarm tells of one that no consumer takes.',
  });
  return queue;
}

export function createTable(scope: Construct): dynamodb.ITable {
  const table = new dynamodb.Table(scope, 'Fleet', {
    partitionKey: { name: 'pk', type: dynamodb.AttributeType.STRING },
    timeToLiveAttribute: 'expires',
    billingMode: dynamodb.BillingMode.PAY_PER_REQUEST,
    removalPolicy: RemovalPolicy.DESTROY,
  });
  Validations.of(table).acknowledge({
    id: 'AwsSolutions-DDB3',
    reason: 'The table holds live reservations and leases. Restoring old ones would overspend the limit.',
  });
  return table;
}

/** Outlives the stack, with its TLS policy. It must be unnamed, or it would block the next stack. */
export function createBucket(
  scope: Construct,
  { encryptionKey, resultsRetention }: DrainerProps,
): s3.IBucket {
  const bucket = new s3.Bucket(scope, 'Results', {
    // Without a bucket key, each object costs a call to KMS.
    ...(encryptionKey
      ? { encryption: s3.BucketEncryption.KMS, encryptionKey, bucketKeyEnabled: true }
      : { encryption: s3.BucketEncryption.S3_MANAGED }),
    blockPublicAccess: s3.BlockPublicAccess.BLOCK_ALL,
    enforceSSL: true,
    // A task that is killed while it saves a file leaves parts, which are hidden and billed.
    lifecycleRules: [{ abortIncompleteMultipartUploadAfter: Duration.days(1), expiration: resultsRetention }],
  });
  Validations.of(bucket).acknowledge({
    id: 'AwsSolutions-S1',
    reason: 'Access logs need a second bucket that outlives the stack. CloudTrail data events can audit it.',
  });
  // Kept even when a first deploy rolls back: a worker may have written, and S3 deletes only an empty bucket.
  RemovalPolicies.of(bucket).apply(RemovalPolicy.RETAIN);
  return bucket;
}

export function resultsUri(bucket: s3.IBucket): string {
  return bucket.s3UrlForObject(RESULTS_PREFIX);
}
