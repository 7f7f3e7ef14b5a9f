import { Aws, Fn, aws_sqs as sqs, type aws_s3 as s3 } from 'aws-cdk-lib';
import type { Drainer } from '../src';
import { orNothing, whenGiven } from './conditions';
import { grantOf } from './grants';
import type { OptionalParts } from './optional';
import type { Parameters } from './parameters';

/** Without a `KmsKeyArn`, the queues and the bucket go back to the keys of SQS and S3. */
export function chooseEncryption(drainer: Drainer, { KmsKeyArn }: Parameters, optional: OptionalParts): void {
  const hasKey = whenGiven(KmsKeyArn);
  const either = (withKey: unknown, without: unknown): unknown =>
    Fn.conditionIf(hasKey.logicalId, withKey, without);
  const key = KmsKeyArn.valueAsString;
  optional.keepIf(hasKey, KmsKeyArn, grantOf(drainer, 'KeyGrant'));

  for (const queue of drainer.node.findAll().filter((node) => node instanceof sqs.CfnQueue)) {
    queue.addPropertyOverride('KmsMasterKeyId', orNothing(KmsKeyArn, key));
    queue.addPropertyOverride('SqsManagedSseEnabled', either(Aws.NO_VALUE, true));
  }
  bucketOf(drainer).addPropertyOverride(
    'BucketEncryption.ServerSideEncryptionConfiguration',
    either(
      [
        {
          BucketKeyEnabled: true,
          ServerSideEncryptionByDefault: { SSEAlgorithm: 'aws:kms', KMSMasterKeyID: key },
        },
      ],
      [{ ServerSideEncryptionByDefault: { SSEAlgorithm: 'AES256' } }],
    ),
  );
}

export function chooseRetention(drainer: Drainer, { ResultsRetentionDays: days }: Parameters): void {
  bucketOf(drainer).addPropertyOverride(
    'LifecycleConfiguration.Rules.0.ExpirationInDays',
    orNothing(days, days.valueAsString),
  );
}

function bucketOf({ resultsBucket }: Drainer): s3.CfnBucket {
  return resultsBucket.node.defaultChild as s3.CfnBucket;
}
