<!-- Lists the jars of a Kafka broker. Nothing is built from it. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>rsm-stream</groupId>
  <artifactId>local-kafka</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <properties>
    <!-- Also the tag of the container image. -->
    <kafka.version>4.2.1</kafka.version>
    <log4j.version>2.25.3</log4j.version>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>${kafka.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.logging.log4j</groupId>
      <artifactId>log4j-core</artifactId>
      <version>${log4j.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.logging.log4j</groupId>
      <artifactId>log4j-slf4j-impl</artifactId>
      <version>${log4j.version}</version>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.8.1</version>
      </plugin>
    </plugins>
  </build>
</project>
