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

export const RESULTS_PREFIX = 'results';

export interface Queues {
  readonly queue: sqs.IQueue;
  readonly deadLetterQueue: sqs.IQueue;
}

export function createQueues(scope: Construct, queueName: string | undefined): Queues {
  const common: sqs.QueueProps = {
    encryption: sqs.QueueEncryption.SQS_MANAGED,
    enforceSSL: true,
    retentionPeriod: Duration.days(14),
  };
  const deadLetterQueue = keep(new sqs.Queue(scope, 'DeadLetters', common));
  const queue = new sqs.Queue(scope, 'Jobs', {
    ...common,
    queueName,
    // The worker counts attempts itself. This only stops a job that crashes it.
    deadLetterQueue: { queue: deadLetterQueue, maxReceiveCount: 20 },
  });
  return { queue, deadLetterQueue };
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

export function createBucket(scope: Construct): s3.IBucket {
  const bucket = new s3.Bucket(scope, 'Results', {
    encryption: s3.BucketEncryption.S3_MANAGED,
    blockPublicAccess: s3.BlockPublicAccess.BLOCK_ALL,
    enforceSSL: true,
  });
  Validations.of(bucket).acknowledge({
    id: 'AwsSolutions-S1',
    reason: 'Access logs need a second bucket that outlives the stack. CloudTrail data events can audit it.',
  });
  return keep(bucket);
}

export function resultsUri(bucket: s3.IBucket): string {
  return bucket.s3UrlForObject(RESULTS_PREFIX);
}

/** Outlives the stack, with its TLS policy. It must be unnamed, or it would block the next stack. */
function keep<T extends Construct>(resource: T): T {
  RemovalPolicies.of(resource).apply(RemovalPolicy.RETAIN_ON_UPDATE_OR_DELETE);
  return resource;
}
