# The security group and the two roles that cluster.yaml needs. See cluster.md.
#
#   aws cloudformation deploy --region us-west-2 --stack-name labelfleet \
#       --template-file docs/aws-stack.yaml --capabilities CAPABILITY_NAMED_IAM \
#       --parameter-overrides Bucket=BUCKET SshFrom=YOUR_IP/32
AWSTemplateFormatVersion: "2010-09-09"
Description: A security group in the default VPC, and roles for labelfleet's Ray nodes.

Parameters:
  Bucket:
    Type: String
    Description: The bucket with data/, cache/ and the runs.
  SshFrom:
    Type: String
    Description: The addresses that may use SSH, such as 192.0.2.7/32.
    AllowedPattern: '\d+\.\d+\.\d+\.\d+/(1[6-9]|2\d|3[0-2])'

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The nodes of labelfleet
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: !Ref SshFrom}
  BetweenNodes:  # Ray adds no rule to a group that it is given
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !GetAtt Nodes.GroupId
      SourceSecurityGroupId: !GetAtt Nodes.GroupId
      IpProtocol: "-1"

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: worker
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket  # without it, S3 calls a missing object forbidden
                Resource: !Sub arn:aws:s3:::${Bucket}
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub arn:aws:s3:::${Bucket}/data/*
              - Effect: Allow
                Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
                Resource:
                  - !Sub arn:aws:s3:::${Bucket}/cache/*
                  - !Sub arn:aws:s3:::${Bucket}/*/unfinished/*
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: labelfleet-worker
      Roles: [!Ref WorkerRole]

  HeadRole:  # Ray's default has all of EC2 and S3, but cannot give a worker its role
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: head
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket
                Resource: !Sub arn:aws:s3:::${Bucket}
              - Effect: Allow
                Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
                Resource: !Sub arn:aws:s3:::${Bucket}/*
              - Effect: Allow
                Action: ["ec2:DescribeInstances", "ec2:DescribeInstanceTypes", "ec2:RunInstances"]
                Resource: "*"
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": labelfleet}}
              - Effect: Allow
                Action: iam:PassRole
                Resource: !GetAtt WorkerRole.Arn
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole  # for an account's first spot instance
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: labelfleet-head
      Roles: [!Ref HeadRole]

Outputs:
  SecurityGroup:
    Description: For SecurityGroupIds in cluster.yaml.
    Value: !GetAtt Nodes.GroupId
