AWSTemplateFormatVersion: "2010-09-09"
Description: The instance profiles that shardtok's cluster.yaml names. See docs/cluster.md.

Parameters:
  Input:
    Type: String
    Description: BUCKET/PREFIX that holds the corpus
    AllowedPattern: "[^/:]+(/[^/]+)*"
  Output:
    Type: String
    Description: BUCKET/PREFIX that holds the outputs
    AllowedPattern: "[^/:]+(/[^/]+)*"

Resources:
  Storage:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # Without this on the whole bucket, S3 answers 403 for a file that does not exist.
          - Effect: Allow
            Action: s3:ListBucket
            Resource:
              - Fn::Sub:
                  - arn:${AWS::Partition}:s3:::${Bucket}
                  - Bucket: {Fn::Select: [0, {Fn::Split: [/, {Ref: Input}]}]}
              - Fn::Sub:
                  - arn:${AWS::Partition}:s3:::${Bucket}
                  - Bucket: {Fn::Select: [0, {Fn::Split: [/, {Ref: Output}]}]}
          # The prefix itself is looked up too, in case it is a single shard.
          - Effect: Allow
            Action: s3:GetObject
            Resource:
              - Fn::Sub: arn:${AWS::Partition}:s3:::${Input}
              - Fn::Sub: arn:${AWS::Partition}:s3:::${Input}/*
              - Fn::Sub: arn:${AWS::Partition}:s3:::${Output}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource:
              - Fn::Sub: arn:${AWS::Partition}:s3:::${Output}/*

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: [{Ref: Storage}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: [{Ref: Storage}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances]
                Resource: "*"
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition:
                  StringEquals: {ec2:CreateAction: RunInstances}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition:
                  StringEquals: {ec2:ResourceTag/ray-cluster-name: shardtok}
              - Effect: Allow
                Action: iam:PassRole
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
              - Effect: Allow
                Action: ssm:GetParameters
                Resource:
                  Fn::Sub: arn:${AWS::Partition}:ssm:*::parameter/aws/service/deeplearning/*

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: shardtok-worker
      Roles: [{Ref: WorkerRole}]

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: shardtok-head
      Roles: [{Ref: HeadRole}]
