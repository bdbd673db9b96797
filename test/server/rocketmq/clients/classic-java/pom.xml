<?xml version="1.0" encoding="UTF-8"?>
<!-- Only a list of what to fetch. Each profile is a class path of its own. The tools are mqadmin, and bring the client. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>gantry.test</groupId>
  <artifactId>classic-clients</artifactId>
  <version>1</version>
  <packaging>pom</packaging>
  <profiles>
    <profile>
      <id>java4</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-tools</artifactId><version>4.9.8</version></dependency>
      </dependencies>
    </profile>
    <profile>
      <id>java5</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-tools</artifactId><version>5.5.1</version>
          <!-- 58 MB that only a broker uses. -->
          <exclusions><exclusion><groupId>org.rocksdb</groupId><artifactId>rocksdbjni</artifactId></exclusion></exclusions>
        </dependency>
      </dependencies>
    </profile>
    <profile>
      <id>spring</id>
      <dependencies>
        <dependency><groupId>org.apache.rocketmq</groupId><artifactId>rocketmq-spring-boot-starter</artifactId><version>2.3.6</version></dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
