import {
  aws_iam as iam,
  type aws_dynamodb as dynamodb,
  type aws_ecs as ecs,
  type aws_s3 as s3,
} from 'aws-cdk-lib';
import { anyTaskArn, serviceArn } from './cluster';
import { RESULTS_PREFIX, type Queues } from './storage';

export interface Resources extends Queues {
  readonly table: dynamodb.ITable;
  readonly bucket: s3.IBucket;
  readonly cluster: ecs.ICluster;
}

// IAM has no batch actions for SQS: each batch call is allowed by the single one.
const SETTLE = ['sqs:DeleteMessage', 'sqs:ChangeMessageVisibility'];

/** `drainer enqueue`, which also counts the batch and wakes the service. */
export function producerStatements(resources: Resources): iam.PolicyStatement[] {
  return [allow(['sqs:GetQueueUrl'], resources.queue.queueArn), ...sendStatements(resources)];
}

function sendStatements(resources: Resources): iam.PolicyStatement[] {
  const { queue, table, cluster } = resources;
  return [
    allow(['sqs:GetQueueAttributes', 'sqs:ListQueueTags', 'sqs:SendMessage'], queue.queueArn),
    allow(['dynamodb:BatchGetItem', 'dynamodb:UpdateItem'], table.tableArn),
    allow(['ecs:DescribeServices', 'ecs:UpdateService'], serviceArn(cluster)),
    ...keyStatements(resources),
  ];
}

/** `drainer work`. It sends too: a long retry is a delayed copy. */
export function workerStatements(resources: Resources): iam.PolicyStatement[] {
  const { queue, deadLetterQueue, bucket, cluster } = resources;
  return [
    ...sendStatements(resources),
    allow(['sqs:ReceiveMessage', ...SETTLE], queue.queueArn),
    allow(['sqs:GetQueueAttributes', 'sqs:SendMessage'], deadLetterQueue.queueArn),
    allow(['s3:PutObject'], bucket.arnForObjects(`${RESULTS_PREFIX}/*`)),
    allow(['ecs:DescribeTasks', 'ecs:UpdateTaskProtection'], anyTaskArn(cluster)),
    // Its only resource type is the container instance, which Fargate lacks.
    new iam.PolicyStatement({
      actions: ['ecs:ListTasks'],
      resources: ['*'],
      conditions: { ArnEquals: { 'ecs:cluster': cluster.clusterArn } },
    }),
  ];
}

/** Every other command. */
export function operatorStatements(resources: Resources): iam.PolicyStatement[] {
  const { queue, deadLetterQueue, table, bucket } = resources;
  return [
    ...producerStatements(resources),
    allow(
      ['sqs:GetQueueUrl', 'sqs:GetQueueAttributes', 'sqs:ReceiveMessage', ...SETTLE],
      deadLetterQueue.queueArn,
    ),
    // `check` probes these with a made-up receipt. With no right to receive, no real one is to be had.
    allow(SETTLE, queue.queueArn),
    allow(['dynamodb:DescribeTable', 'dynamodb:DescribeTimeToLive'], table.tableArn),
    allow(['s3:ListBucket'], bucket.bucketArn),
    allow(['s3:GetObject'], bucket.arnForObjects(`${RESULTS_PREFIX}/*`)),
  ];
}

export function wakeStatements({ queue, table, cluster }: Resources): iam.PolicyStatement[] {
  return [
    allow(['sqs:GetQueueAttributes'], queue.queueArn),
    allow(['dynamodb:GetItem'], table.tableArn),
    allow(['ecs:DescribeServices', 'ecs:UpdateService'], serviceArn(cluster)),
  ];
}

/** An existing queue may be encrypted with a key of its owner's. */
function keyStatements({ queue, deadLetterQueue }: Queues): iam.PolicyStatement[] {
  const keys = [queue, deadLetterQueue].flatMap((each) => each.encryptionMasterKey?.keyArn ?? []);
  return keys.length > 0 ? [allow(['kms:Decrypt', 'kms:GenerateDataKey'], ...keys)] : [];
}

function allow(actions: string[], ...resources: string[]): iam.PolicyStatement {
  return new iam.PolicyStatement({ actions, resources });
}
