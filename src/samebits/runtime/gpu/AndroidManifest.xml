<?xml version="1.0" encoding="utf-8"?>
<!-- Copy these lines into your app's <application>. From API level 31 on, an app can open only the
     vendor libraries that it names. required="false" lets it install where they are absent. -->
<manifest xmlns:android="http://schemas.android.com/apk/res/android">
  <application>
    <uses-native-library android:name="libOpenCL.so" android:required="false" />
    <uses-native-library android:name="libOpenCL-pixel.so" android:required="false" />
    <uses-native-library android:name="libOpenCL-car.so" android:required="false" />
  </application>
</manifest>
